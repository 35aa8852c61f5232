# What `mpbench run` does when no suite is named. It needs no network.
models: [lenet5, timm:test_resnet, torchvision:shufflenet_v2_x0_5]
data: fashion-mnist-subset
grid: [e4m2, e5m10]
