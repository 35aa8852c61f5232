"""The grid entries that are not simulated."""

NATIVE_TYPES = {"native-fp16": "float16", "native-bf16": "bfloat16"}
