# A baseline: the mean of `members` seed replicates, with no draws.
defaults: [plain, _self_]
name: replicates
fraction: 0
