name: vgg16
width: 1.0
