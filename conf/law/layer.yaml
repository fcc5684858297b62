scope: layer
source: bootstrap
family: auto
