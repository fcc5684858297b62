# The most robust setting that costs at most `budget` of clean accuracy.
defaults: [plain, _self_]
name: tuned
fraction: 0
epochs: 2
