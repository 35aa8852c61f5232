# The formats that hardware ships, on four pretrained CNNs. Give --data ImageNet images, by synset.
include: imagenet-cnns
grid: [int8, uint8, "e4m3fn:scaled", binary8p4/fp32, fixed16.8/fp32, bfp8, mxfp8_e4m3, mxfp6_e2m3,
       mxint8, mxfp4, nvfp4, uint8row, native-bf16]
