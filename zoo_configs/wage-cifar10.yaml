# The CIFAR-10 experiment of Wu et al. (ICLR 2018), whose authors' log ends at 7.26% error.
# Not reproduced: this suite has not been run to its end.
include: wage
models: [wage_vgg7]
data: cifar-10
epochs: 300
augment: [crop, flip]
sched: multistep
decay_milestones: [200, 250]
decay_rate: 0.125
lr: 0.01
