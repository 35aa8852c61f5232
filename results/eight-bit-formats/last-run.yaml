grid:
- e4m3fn/fp32
- e5m2/fp32
- binary8p4/fp32
- binary8p3/fp32
- posit8/fp32
- posit8es1/fp32
- posit8es0/fp32
- hif8/fp32
- super4m3b1/fp32
- int8
- e4m3fn:scaled
- e5m2:scaled
- binary8p4:scaled
models:
- timm:resnet18.a1_in1k
- timm:mobilenetv3_small_100.lamb_in1k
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
threads: 1
launcher: local
time: 240
gpus: 0
