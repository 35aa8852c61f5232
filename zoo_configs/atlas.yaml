# Seven families of pretrained CNNs in twenty specs, from 16 bits down to 4. Give --data ImageNet
# images, by synset.
models:
  - timm:resnet18.a1_in1k
  - timm:regnety_002.pycls_in1k
  - timm:convnext_atto.d2_in1k
  - timm:mobilenetv2_100.ra_in1k
  - timm:mobilenetv3_small_100.lamb_in1k
  - timm:mobilenetv4_conv_small.e2400_r224_in1k
  - timm:efficientnet_b0.ra_in1k
data: imagenet
grid:
  # 16 bits, in every product and sum, and in the operands alone.
  - fp16
  - bf16
  - bf16/fp32
  # 8 bits with no scale.
  - e4m3fn/fp32
  - e5m2/fp32
  - hif8/fp32
  - posit8/fp32
  # 8 bits with scales.
  - e4m3fn:scaled
  - e4m3fn:scaled/h100
  - mxfp8_e4m3
  - mxint8
  - int8
  - w8a8
  - int8/int18
  # 6 bits.
  - mxfp6_e2m3
  - w6a6
  # 4 bits, in the weights alone and in both operands.
  - w4a8
  - w4a8+ptq
  - mxfp4
  - nvfp4
batch_size: 25
calibration_samples: 64
