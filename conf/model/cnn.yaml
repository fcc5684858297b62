name: cnn
width: 1.0
