grid:
- bf16/fp32
- e4m3fn/fp16
- int8
- mxfp8_e4m3
- w4a8
- w4a8+ptq
models:
- unet_small
data: camvid
task: segmentation
mode: eval
batch_size: 8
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
calibration_samples: 32
allow_chance: false
epochs: 20
opt: adamw
lr: 0.004
wage_lr: 8.0
momentum: 0.9
weight_decay: 0.05
sched: cosine
decay_rate: 0.1
augment:
- crop
- flip
tensorboard: false
device:
- cpu
threads: 1
launcher: local
time: 240
gpus: 0
