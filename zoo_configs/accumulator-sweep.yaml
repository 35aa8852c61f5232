# FP8 operands with exact products: how narrow can the sum be, and do chunks help?
include: default
grid: [e4m3fn/fp32, e4m3fn/e5m2-10, "e4m3fn/e5m2-5:chunk16"]
