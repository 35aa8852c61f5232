# A small U-Net, trained once in float32 on street scenes, and then evaluated in five formats.
# Give --data a folder of images and masks, such as CamVid at 240x180.
models: [unet_small]
data: camvid
grid: [bf16/fp32, e4m3fn/fp16, int8, mxfp8_e4m3, w4a8, w4a8+ptq]
batch_size: 8
calibration_samples: 32
epochs: 20
opt: adamw
lr: 0.004
weight_decay: 0.05
augment: [crop, flip]
