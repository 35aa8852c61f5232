# A look at a few formats in under a minute. It needs no network.
models: [lenet5, mlp]
grid: [e4m2, e4m3fn/fp16, bf16, fp16]
