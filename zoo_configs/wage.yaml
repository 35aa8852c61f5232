# WAGE at 2-8-8-8 bits on a small network, beside ordinary SGD in float32.
models: [wage_small]
data: fashion-mnist
mode: train
grid: [wage]
epochs: 10
batch_size: 128
sched: constant
wage_lr: 8
lr: 0.02
