"""Pretrained models in w8a8+ptq, in ONNX Runtime and in mpbench."""

from dataclasses import replace

import onnx
import pytest
import timm.data
import torch
from conftest import SHARED_IMAGES
from onnx_checks import outputs_of, relative_error, session_for
from PIL import Image
from scipy.stats import binomtest

import mpbench
from mpbench.conversion.product_calls import computing_products

CALIBRATION_IMAGES = SHARED_IMAGES.with_name("imagenet-750") / "train"
BATCH_SIZE = 10

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CALIBRATION_IMAGES.is_dir(), reason="needs the ImageNet samples"),
]


def images_and_labels(preprocessing):
    transform = timm.data.create_transform(**preprocessing)
    synsets = timm.data.ImageNetInfo().label_names()
    paths = sorted(SHARED_IMAGES.glob("n*/*"))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    return images, torch.tensor([synsets.index(path.parent.name) for path in paths])


def errors_by_layer(model, path, images):
    """Gives each of our layers the runtime's own input codes, and compares the two outputs."""
    exported = onnx.load(path)
    graph = exported.graph
    maker_of = {node.output[0]: node for node in graph.node}
    products = {
        maker_of[node.input[1]].input[0].removesuffix(".weight.codes"): node
        for node in graph.node
        if node.op_type in ("Conv", "Gemm")
    }
    names = [name for node in products.values() for name in (node.input[0], node.output[0])]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = session_for(exported.SerializeToString())
    values = dict(zip(names, outputs_of(session, images), strict=True))
    errors = {}

    def compare(call):
        node = products[call.name]
        ours = replace(call, x=values[node.input[0]]).run()
        errors[call.name] = relative_error(values[node.output[0]], ours)
        return ours

    with torch.no_grad(), computing_products(compare):
        model(images)
    assert errors.keys() == products.keys()
    return errors


def predictions(compute, images):
    with torch.no_grad():
        return torch.cat([compute(batch).argmax(1) for batch in images.split(BATCH_SIZE)])


def runtime_predictions(session, images):
    return predictions(lambda batch: outputs_of(session, batch)[0], images)


def check_against_the_runtime(model, path):
    images, labels = images_and_labels(model.origin["preprocessing"])
    mpbench.export(model, path, images[:1])
    errors = errors_by_layer(model, path, images[:4])
    print(f"{len(errors)} layers, with a relative error of up to {max(errors.values()):.1e}")
    ours = predictions(model, images)
    print(f"mpbench: {(ours == labels).float().mean():.1%}")
    sessions = {
        "unoptimised": session_for(path),
        "default": session_for(path, optimised=True),
        "x64quantprecision": session_for(path, True, ["session.x64quantprecision"]),
    }
    p_values = {}
    for name, session in sessions.items():
        theirs = runtime_predictions(session, images)
        same = int((theirs == ours).sum())
        print(f"{name}: {(theirs == labels).float().mean():.1%}, and our class for {same} images")
        lost = int(((ours == labels) & (theirs != labels)).sum())
        won = int(((ours != labels) & (theirs == labels)).sum())
        p_values[name] = binomtest(lost, lost + won).pvalue if lost + won else 1  # McNemar's test
    assert max(errors.values()) < 1e-5
    assert (ours == labels).float().mean() > 0.75
    assert min(p_values.values()) > 0.05


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"])
def test_the_runtime_gives_our_layers_and_our_accuracy(name, cli, tmp_path):
    data = "--data", SHARED_IMAGES, "--calibration-data", CALIBRATION_IMAGES
    fit = "--grid=w8a8+ptq", "--fold-bn", "--calibration-samples=32", "--device=cpu"
    cli("export", f"--models=timm:{name}", *data, *fit, "--out=model.safetensors")
    check_against_the_runtime(mpbench.load("model.safetensors"), tmp_path / "model.onnx")
