name: inception_v3
