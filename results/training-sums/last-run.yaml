grid:
- bf16
- e5m2/e6m9
- e5m2/e6m9:chunk64
- e5m2/e6m9:sr
models:
- lenet5
data: fashion-mnist-subset
task: classification
mode: train
batch_size: 64
seed:
- 0
- 1
- 2
fold_bn: false
calibration: mse
percentile: 99.99
loss_scale: dynamic
use_ema: false
pretrained: false
data_dtype: float32
mean_image: false
calibration_samples: 128
allow_chance: false
epochs: 3
opt: sgd
wage_lr: 8.0
momentum: 0.9
weight_decay: 0.0005
sched: cosine
decay_rate: 0.1
tensorboard: false
device:
- auto
threads: 1
launcher: local
time: 240
gpus: 0
