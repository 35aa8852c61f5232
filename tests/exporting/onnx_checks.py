"""Runs exported models in ONNX Runtime."""

import onnxruntime
import torch


def session_for(model, optimised=False, settings=()):
    """Opens a file or its bytes. Unless `optimised`, the runtime computes each node as it is."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for setting in settings:
        options.add_session_config_entry(setting, "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def outputs_of(session, *inputs):
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def relative_error(actual, expected):
    """The largest error, as a share of the largest magnitude."""
    assert actual.shape == expected.shape
    return float((actual - expected).abs().max() / expected.abs().max())
