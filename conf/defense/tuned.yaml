# The most robust setting that costs at most `budget` of clean accuracy.
name: tuned
fraction: 0
epochs: 2
