"""Packs csrc/ and zoo_configs/ inside the wheel's package. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

SHIPPED = ["csrc", "csrc/cpu", "csrc/cuda", "zoo_configs"]
FOLDERS = {f"mpbench.{folder.replace('/', '.')}": folder for folder in SHIPPED}

setup(
    packages=[*find_namespace_packages(include=["mpbench*"], exclude=["*.__pycache__"]), *FOLDERS],
    package_dir={"mpbench": "mpbench", **FOLDERS},
    package_data={"": ["*.h", "*.cpp", "*.cu", "*.cuh", "*.yaml", "*.npz", "*.txt", "py.typed"]},
)
