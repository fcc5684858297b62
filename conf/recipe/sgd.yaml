# Plain SGD with Nesterov momentum and a triangular schedule.
name: sgd
epochs: 4
batch_size: 128
lr: 0.1
warmup: 0.2
momentum: 0.9
weight_decay: 0.0005
label_smoothing: 0.0
shift: 2
flip: true
adversary: none
eps: 0
pgd_steps: 5
guard: false
cutout: 0
muon_lr: 0
