# For a GPU: plain SGD, for as long as VGG16 needs to reach 94%.
name: long
epochs: 80
batch_size: 512
lr: 0.4
shift: 4
cutout: 8
label_smoothing: 0.1
