"""Checks where an export may be written, without torch, so that the command can ask first."""

import os
from importlib.util import find_spec
from pathlib import Path

from mpbench.errors import InputError
from mpbench.files import check_replaceable

# Safetensors starts with the length of its header, and the header with the metadata.
_SIGNATURE = rb'.{8}\{"__metadata__":\{"mpbench_export":'
ONNX_PRODUCER = "mpbench"
# ONNX starts with the version of its format, and then the length and the name of its producer.
_ONNX_SIGNATURE = rb"\x08.\x12\x07" + ONNX_PRODUCER.encode()
_ONNX_PACKAGES = ("onnx", "onnxscript")
_OTHER_FORMATS = """
    .ort .pt .pth .pt2 .pte .ptl .ts .torchscript .ckpt .bin .pkl .pickle .npy .npz .mat .h5
    .hdf5 .keras .pb .tflite .gguf .mlmodel .mlpackage .engine .trt .plan .msgpack .json .yaml .yml
    .xml .csv .txt .zip .tar .gz
"""


def is_onnx(path: Path) -> bool:
    """Tells whether a path asks for ONNX. Any other export is a safetensors file."""
    return path.suffix.lower() == ".onnx"


def check_destination(path: Path) -> None:
    """Refuses a path that names another format, cannot be written, or holds anything but an export.

    Raises:
        InputError: With the cause, which for ONNX may be that its packages are not installed.
    """
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise InputError(
            f"an export is a safetensors or an ONNX file, and {path.suffix} names another format; "
            f"call it {path.with_suffix('.safetensors')} or {path.with_suffix('.onnx')}"
        )
    if is_onnx(path) and not all(map(find_spec, _ONNX_PACKAGES)):
        raise InputError(
            f"an ONNX export needs the onnx extra: pip install {' '.join(_ONNX_PACKAGES)}"
        )
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"cannot write {path}, which is no ordinary file")
    if is_onnx(path):
        check_replaceable(path, _ONNX_SIGNATURE, "an earlier ONNX export of mpbench's")
    else:
        check_replaceable(path, _SIGNATURE, "an earlier export")
    # Folders that are missing will be made, inside the nearest one that is there.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write {path}: {folder} is not a folder that can be written to")
