# MART, with TRADES' radius and steps, as in its paper.
defaults: [trades, _self_]
name: mart
adversary: mart
lr: 0.05
