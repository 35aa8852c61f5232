# Training with FP8 operands and a 16-bit sum, after Wang et al. (NeurIPS 2018).
models: [lenet5]
mode: train
grid: [bf16, e5m2/e6m9, "e5m2/e6m9:chunk64", "e5m2/e6m9:sr"]
seed: [0, 1, 2]
