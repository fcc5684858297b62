# The source's defense.
name: plain
base: 0
layers: 1
fraction: 0.05
members: 10
combine: mean
