# A quarter of the channels, for a CPU.
name: vgg16
width: 0.25
