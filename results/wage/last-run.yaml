grid:
- wage
models:
- wage_small
data: fashion-mnist-files
task: classification
mode: train
batch_size: 128
seed:
- 0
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
epochs: 2
opt: sgd
lr: 0.02
wage_lr: 8.0
momentum: 0.9
weight_decay: 0.0005
sched: constant
decay_rate: 0.1
tensorboard: false
device:
- auto
threads: 1
launcher: local
time: 240
gpus: 0
