# Pretrained CNNs on real matrix units, and on one that keeps fewer and fewer bits.
# Give --data a folder of ImageNet images, by synset.
models: [timm:resnet18.a1_in1k, timm:mobilenetv2_100.ra_in1k]
data: imagenet
batch_size: 32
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
