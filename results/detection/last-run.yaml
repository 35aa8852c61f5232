grid:
- e5m10
- e4m3fn:scaled
- int8
- mxfp4
models:
- detr:resnet50
data: coco-50
task: detection
mode: eval
batch_size: 64
seed:
- 0
fold_bn: false
calibration: mse
percentile: 99.99
loss_scale: dynamic
use_ema: false
pretrained: true
data_dtype: float32
mean_image: false
calibration_samples: 8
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
