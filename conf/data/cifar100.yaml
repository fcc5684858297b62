name: cifar100
root: ${oc.env:ROBUSTNETS_DATA,null}
train_images: null
