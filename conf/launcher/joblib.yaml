# @package _global_
# A sweep's jobs side by side on this machine, sharing its cores out. Needs the `joblib` extra.
defaults:
  - override /hydra/launcher: joblib

replicates:
  workers: 1
