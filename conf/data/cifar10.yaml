name: cifar10
root: ${oc.env:ROBUSTNETS_DATA,null}
train_images: null
