grid:
- int8/int32
- int8/trunc2/int32
- int8/trunc4/int32
- int8/trunc6/int32
- int8/trunc8/int32
- int8/drum6/int32
- int8/drum5/int32
- int8/drum4/int32
- int8/drum3/int32
- int8/mitchell/int32
- int8/mul8s_1kv8/int32
- int8/mul8s_1kr8/int32
- int8/mul8s_1l2h/int32
- int8/mul8s_1kvl/int32
- int8/mul8s_1l2d/int32
- int8/mul8s_1l1g/int32
- int8/mul8s_1kr3/int32
- uint8/mul8u_2ac/int32
- uint8/mul8u_fta/int32
- int8/mul8s_1l2h/int32+bias
- uint8/mul8u_2ac/int32+bias
models:
- timm:resnet18.a1_in1k
data: imagenet-250
task: classification
mode: eval
limit: 100
batch_size: 32
seed:
- 0
multipliers:
  mul8s_1kv8:
    table: multipliers/mul8s_1KV8.npy
    power: 0.425
  mul8s_1kr8:
    table: multipliers/mul8s_1KR8.npy
    power: 0.369
  mul8s_1l2h:
    table: multipliers/mul8s_1L2H.npy
    power: 0.301
  mul8s_1kvl:
    table: multipliers/mul8s_1KVL.npy
    power: 0.289
  mul8s_1l2d:
    table: multipliers/mul8s_1L2D.npy
    power: 0.2
  mul8s_1l1g:
    table: multipliers/mul8s_1L1G.npy
    power: 0.126
  mul8s_1kr3:
    table: multipliers/mul8s_1KR3.npy
    power: 0.052
  mul8u_2ac:
    table: multipliers/mul8u_2AC.npy
    power: 0.311
  mul8u_fta:
    table: multipliers/mul8u_FTA.npy
    power: 0.084
fold_bn: false
calibration: mse
percentile: 99.99
loss_scale: dynamic
use_ema: false
pretrained: false
data_dtype: float32
mean_image: false
calibration_data: imagenet-750/train
calibration_samples: 32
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
