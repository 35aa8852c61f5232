# What is won by keeping the first and last layers in float32, as is often done?
include: default
grid: [e4m2, e4m2-ends, e5m3, e5m3-ends]
recipes:
  e4m2-ends: {spec: e4m2, layer: {first: fp32, last: fp32}}
  e5m3-ends: {spec: e5m3, layer: {first: fp32, last: fp32}}
