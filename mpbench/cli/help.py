"""How `--help` is laid out: options under their topics, and then examples."""

from typing import Any

from typer.core import TyperCommand

_TOPICS = {
    "What to run": "models grid data task mode limit batch_size seed out",
    "Arithmetic": "layer ops fold_bn data_dtype mean_image",
    "Calibration of scaled formats": "calibration percentile calibration_data calibration_samples",
    "Weights and classes": "checkpoint use_ema pretrained class_map num_classes allow_chance",
    "Preprocessing": "img_size input_size in_chans mean std crop_pct",
    "Training": "epochs opt lr momentum weight_decay sched warmup_epochs decay_milestones "
    "decay_rate augment tensorboard",
    "Arithmetic of training": "backward opt_spec eval_spec loss_scale wage_lr",
    "Your own formats, figures and code": "formats multipliers energy plugins",
    "Devices and clusters": "device threads jobs timeout shard launcher partition time gpus",
}
TOPIC_OF_KEY = {key: topic for topic, keys in _TOPICS.items() for key in keys.split()}

EXAMPLES = {
    "run": [
        "mpbench run quick",
        "mpbench run --models resnet18 --data ~/imagenet/val --grid int8,e4m3fn/fp16",
        "mpbench run --models lenet5 --mode train --grid bf16/fp32",
    ],
    "report": [
        "mpbench report mpbench-runs/default --all",
        "mpbench report run-a run-b --where 'format=e5*' --pivot top1_diff",
    ],
    "explain": ["mpbench explain --models lenet5 --grid e4m2"],
    "search": ["mpbench search --models lenet5 --grid w4a8,int8,fp16 --max-drop 1"],
    "accumulators": ["mpbench accumulators --models lenet5 --grid int8/int16"],
    "export": ["mpbench export --models lenet5 --grid int8 --out lenet5.safetensors"],
    "vectors": ["mpbench vectors --models lenet5 --grid int8/int32 --only first"],
    "formats": ["mpbench formats", "mpbench formats e4m3fn/fp16,posit8"],
    "models": ["mpbench models mobilenet", "mpbench models 'resnet18.*'"],
    "bench": ["mpbench bench --device cpu"],
    "doctor": ["mpbench doctor"],
}


def examples_of(command: str) -> str:
    """Returns the text that ends a command's help."""
    examples = EXAMPLES[command]
    heading = "Examples:" if len(examples) > 1 else "Example:"
    # Click does not wrap a paragraph that starts with \b.
    return "\n".join(["\b", heading, *(f"  {example}" for example in examples)])


class TopicalCommand(TyperCommand):
    """A command whose help lists its own options first, and then a suite's keys by topic."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Writes a section for each topic that has any options."""
        sections: dict[str, list[tuple[str, str]]] = {
            topic: [] for topic in ("Arguments", "Options", *_TOPICS)
        }
        for parameter in self.get_params(ctx):
            topic = getattr(parameter, "rich_help_panel", None) or "Options"
            if parameter.param_type_name == "argument":
                topic = "Arguments"
            if record := parameter.get_help_record(ctx):
                sections[topic].append(record)
        for topic, records in sections.items():
            if records:
                with formatter.section(topic):
                    formatter.write_dl(records, col_max=22)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Writes the examples at the margin, as the other sections are."""
        formatter.write_paragraph()
        formatter.write_text(self.epilog)
