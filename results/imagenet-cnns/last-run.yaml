grid:
- e5m10
- e8m7
- e4m3fn/fp16
- e4m3fn/fp32
- e4m2/fp32
- e4m2
models:
- timm:resnet18.a1_in1k
- timm:mobilenetv2_100.ra_in1k
- timm:mobilenetv3_small_100.lamb_in1k
- timm:efficientnet_b0.ra_in1k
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
launcher: local
time: 240
gpus: 0
