# Pretrained CNNs of four families. Give --data a folder of ImageNet images, by synset.
models:
  - timm:resnet18.a1_in1k
  - timm:mobilenetv2_100.ra_in1k
  - timm:mobilenetv3_small_100.lamb_in1k
  - timm:efficientnet_b0.ra_in1k
data: imagenet
grid: [e5m10, e8m7, e4m3fn/fp16, e4m3fn/fp32, e4m2/fp32, e4m2]
batch_size: 32
