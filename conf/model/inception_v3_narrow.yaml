# A quarter of the channels, for a CPU.
name: inception_v3
width: 0.25
