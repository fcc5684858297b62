name: inception_v3
width: 1.0
