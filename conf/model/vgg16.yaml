name: vgg16
