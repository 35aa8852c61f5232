# How many fraction bits does a model need, with operands, products and sums all in one format?
include: default
grid: [e5m1-10]
