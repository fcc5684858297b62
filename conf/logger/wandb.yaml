name: wandb
project: robustnets
group: null
mode: auto
