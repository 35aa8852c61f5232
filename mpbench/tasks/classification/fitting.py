"""Matches a classifier to a data set: its inputs, its outputs, and where its weights come from.

To fit means that here, and never to train. Each function starts from `fresh`, the classifier as it
would be with random weights, and amends it. A `Head` says which output stands for each class.
"""

from dataclasses import replace
from pathlib import Path

from mpbench.data.dataset import Data
from mpbench.data.splits import check_classes_are_trained
from mpbench.errors import InputError
from mpbench.migrations.weights import upgrade_weights
from mpbench.models.base import Model
from mpbench.models.factories import FactoryModel
from mpbench.models.preprocessing import (
    check_size_is_known,
    for_checkpoint,
    for_request,
    of_architecture,
    with_flags,
)
from mpbench.models.recorded import Recorded, read_recorded
from mpbench.models.settings import ModelRequest, ModelSettings
from mpbench.models.states import weights_digest
from mpbench.models.weights import Weights, read_weights
from mpbench.tasks.classification.classifier import Classifier
from mpbench.tasks.classification.heads import (
    Head,
    check_head,
    check_label_space,
    fresh_head,
    imagenet_head,
    is_wider_than_imagenet,
    named_head,
    possible_heads,
)


def fit_classifier(request: ModelRequest, data: Data) -> Classifier:
    """Chooses a classifier's weights, inputs and outputs. It fetches and trains nothing.

    Raises:
        InputError: There are no weights for the data, or their classes or input size are unclear.
    """
    label, architecture, settings = request.label, request.architecture, request.settings
    head = fresh_head(data, settings)
    preprocessing = for_request(architecture, data, settings)
    fresh = Classifier(
        label,
        architecture,
        settings,
        weights="fresh",
        preprocessing=preprocessing,
        output_count=head.output_count,
        class_outputs=head.class_outputs,
    )
    if data.synthetic:
        return _for_timing(fresh, data)
    if settings.checkpoint:
        return _from_checkpoint(fresh, data, Path(settings.checkpoint).expanduser())
    if settings.pretrained and isinstance(architecture, FactoryModel):
        return _with_factorys_weights(fresh, data)
    return _pretrained_or_trainable(fresh, data)


def _pretrained_or_trainable(fresh: Classifier, data: Data) -> Classifier:
    """Takes the published weights if they know the data's classes, or else plans a training."""
    label, architecture, settings = fresh.label, fresh.architecture, fresh.settings
    known_classes = architecture.pretrained_classes
    if settings.pretrained and not known_classes:
        raise InputError(f"{label} has no pretrained weights")
    pretrained_head = named_head(data, known_classes, settings.num_classes)
    if settings.mode == "train" and is_wider_than_imagenet(known_classes, data, settings):
        pretrained_head = None  # the model is fine-tuned with a new last layer
    if settings.pretrained or (pretrained_head and settings.mode == "eval"):
        preprocessing = with_flags(of_architecture(architecture, data), settings)
        fresh = replace(fresh, preprocessing=preprocessing)
        if pretrained_head:
            check_label_space(label, known_classes, data, settings)
            return _with_head(replace(fresh, weights="pretrained"), pretrained_head)
    if data.train is None:
        raise InputError(_why_untrained(label, architecture, data, settings))
    check_classes_are_trained(data)
    return replace(fresh, weights="features") if settings.pretrained else fresh


def _with_head(classifier: Classifier, head: Head) -> Classifier:
    return replace(classifier, output_count=head.output_count, class_outputs=head.class_outputs)


def _for_timing(fresh: Classifier, data: Data) -> Classifier:
    """Sets a classifier up for synthetic data, on which only its speed means anything.

    It takes its architecture's own input size, and by default random weights. Those will do, since
    weights change its speed only through their zeros.
    """
    architecture, settings = fresh.architecture, fresh.settings
    classifier = replace(
        fresh,
        preprocessing=with_flags(of_architecture(architecture, data), settings),
        output_count=settings.num_classes
        or len(architecture.pretrained_classes)
        or fresh.output_count,
    )
    if not settings.checkpoint:
        return replace(classifier, weights="pretrained" if settings.pretrained else "untrained")
    path = Path(settings.checkpoint).expanduser()
    weights = read_weights(path, settings.use_ema)
    if weights.preprocessing and weights.classes:
        classifier = _as_we_trained_it(classifier, data, weights)
    else:
        recorded = read_recorded(path, weights, architecture).applied_to(classifier.preprocessing)
        classifier = replace(
            classifier, preprocessing=with_flags(recorded.plainly_resized(), settings)
        )
    classifier, cause = _with_weights(classifier, weights)
    if cause:
        raise InputError(f"the checkpoint does not fit {classifier.label}: {cause}")
    # Synthetic labels mean nothing, and output 0 exists however few the checkpoint has.
    return replace(classifier, class_outputs=[0] * len(classifier.class_outputs))


def _why_untrained(label: str, architecture: Model, data: Data, settings: ModelSettings) -> str:
    """Says why a model has no weights for data that it cannot be trained on, and what to do."""
    known_classes = architecture.pretrained_classes
    lacking = f"and {data.name} has no train/ split to train on"
    if not known_classes:
        remedy = "give --checkpoint"
        if isinstance(architecture, FactoryModel):
            remedy += ", or --pretrained if it loads its own"
        return f"{label} has no pretrained weights, {lacking}; {remedy}"
    count = len(known_classes)
    if settings.num_classes not in (None, count):
        return f"{label}'s weights have {count} classes, not {settings.num_classes}, {lacking}"
    unknown = next(name for name in data.classes if name not in known_classes)
    remedy = "name the classes by ImageNet synset, or give --class-map or --checkpoint"
    if all(map(str.isdecimal, data.classes)):
        remedy = f"if the labels are the numbers of its outputs, give --num-classes {count}"
    return f"{label}'s weights have no class {unknown!r}, {lacking}; {remedy}"


def _with_factorys_weights(fresh: Classifier, data: Data) -> Classifier:
    """Chooses the inputs and outputs of a user's model whose factory loads its own weights."""
    classifier = replace(fresh, weights="pretrained")
    if head := imagenet_head(fresh.architecture, data, fresh.settings):
        preprocessing = with_flags(of_architecture(fresh.architecture, data), fresh.settings)
        return _with_head(replace(classifier, preprocessing=preprocessing), head)
    head = possible_heads(data, fresh.settings)[0]
    check_head(head, data)
    return _with_head(classifier, head)


def _from_checkpoint(fresh: Classifier, data: Data, path: Path) -> Classifier:
    """Gives a classifier a file's weights. mpbench's own files state their inputs and classes."""
    weights = read_weights(path, fresh.settings.use_ema)
    if not (weights.preprocessing and weights.classes):
        return _from_foreign_checkpoint(fresh, data, path, weights)
    classifier = _as_we_trained_it(fresh, data, weights)
    classifier = _with_head(classifier, _recorded_head(data, weights.classes))
    classifier, cause = _with_weights(classifier, weights)
    if cause:
        raise InputError(f"the checkpoint does not fit {fresh.label} on {data.name}: {cause}")
    return classifier


def _as_we_trained_it(classifier: Classifier, data: Data, weights: Weights) -> Classifier:
    """Gives a classifier the architecture, inputs and classes that mpbench saved with weights."""
    architecture = classifier.architecture
    weights = upgrade_weights(weights, architecture, data.test.in_files)
    assert weights.preprocessing
    assert weights.classes
    if weights.model:
        architecture = architecture.as_trained(weights.model)
    preprocessing = with_flags(weights.preprocessing, classifier.settings)
    return replace(
        classifier,
        architecture=architecture,
        preprocessing=preprocessing,
        output_count=len(weights.classes),
        fine_tuning=weights.fine_tuning,
    )


def _recorded_head(data: Data, classes: list[str]) -> Head:
    head = named_head(data, classes, num_classes=None)
    if head is None:
        unknown = next(name for name in data.classes if name not in classes)
        raise InputError(f"the checkpoint has no class {unknown!r}, which {data.name} has")
    return head


def _from_foreign_checkpoint(
    fresh: Classifier, data: Data, path: Path, weights: Weights
) -> Classifier:
    """Tries each possible head, in grey and in colour, until another program's weights load."""
    architecture, settings = fresh.architecture, fresh.settings
    recorded = read_recorded(path, weights, architecture)
    imagenet = imagenet_head(architecture, data, settings)
    heads = _heads_to_try(data, settings, recorded, imagenet)
    causes = []
    for head in heads:
        is_imagenet = head == imagenet
        for preprocessing in for_checkpoint(architecture, data, settings, recorded, is_imagenet):
            classifier = _with_head(replace(fresh, preprocessing=preprocessing), head)
            try:
                classifier, cause = _with_weights(classifier, weights)
            except InputError as error:  # it cannot be built in this shape
                cause = str(error)
            if cause:
                causes.append(cause)
                continue
            check_head(head, data)
            if is_imagenet:
                check_label_space(fresh.label, architecture.pretrained_classes, data, settings)
            else:
                check_size_is_known(architecture, data, settings, recorded)
            return classifier
    hint = "; if it has other classes than the data, give --class-map"
    if data.numbered:
        count = fresh.output_count
        hint = f"; with no --class-map, labels up to {count - 1} mean {count} outputs"
    raise InputError(f"the checkpoint does not fit {fresh.label} on {data.name}: {causes[0]}{hint}")


def _heads_to_try(
    data: Data, settings: ModelSettings, recorded: Recorded, imagenet: Head | None
) -> list[Head]:
    """Lists the heads that another program's checkpoint may have, the likeliest first."""
    classes = [] if data.mapped else recorded.classes()  # the user's own map comes first
    if set(classes) & set(data.classes):
        head = _recorded_head(data, classes)
        return [replace(head, output_count=max(head.output_count, settings.num_classes or 0))]
    if imagenet:
        return [imagenet, *possible_heads(data, settings)]
    are_numbers = all(map(str.isdecimal, data.classes)) or all(map(str.isdecimal, classes))
    if not are_numbers:
        raise InputError(
            f"the checkpoint has classes such as {classes[0]!r}, and none of those of {data.name}, "
            f"such as {data.classes[0]!r}; give --class-map, with the class of each output"
        )
    return possible_heads(data, settings)


def _with_weights(classifier: Classifier, weights: Weights) -> tuple[Classifier, str | None]:
    """Gives a classifier the one state dict in a file whose names and shapes match its own.

    The second result is None, or else says why there is no single such state dict.
    """
    if len(weights.candidates) < 2:
        return classifier.with_state(weights.state)
    matching = {}
    for key, state in weights.candidates.items():
        candidate, cause = classifier.with_state(state)
        if cause is None:
            matching[key] = candidate
    if not matching:
        return classifier.with_state(weights.state)
    if len({weights_digest(candidate.state or {}) for candidate in matching.values()}) > 1:
        keys = " and ".join(map(repr, matching))
        return classifier, f"it has weights under {keys}, so save the ones that you mean alone"
    return next(iter(matching.values())), None
