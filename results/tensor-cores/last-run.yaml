grid:
- fp16/v100
- fp16/a100
- bf16/h100
- tf32/ada
- e4m3fn:scaled/fp32
- e4m3fn:scaled/ada
- e4m3fn:scaled/h100
- e4m3fn:scaled/h100:promote128
- fp16/unit:terms16:bits13
- fp16/unit:terms16:bits4-10
models:
- timm:resnet18.a1_in1k
- timm:mobilenetv2_100.ra_in1k
data: imagenet-250
task: classification
mode: eval
batch_size: 32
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
calibration_data: imagenet-750/train
calibration_samples: 64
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
jobs: 2
threads: 1
launcher: local
time: 240
gpus: 0
