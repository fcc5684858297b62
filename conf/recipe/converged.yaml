# Muon until the training images are learned. Without augmentation that takes a few epochs, which a CPU can afford.
name: converged
epochs: 8
batch_size: 256
lr: 0.2
muon_lr: 0.05
warmup: 0.1
label_smoothing: 0.1
shift: 0
flip: false
