# A folder for each class, either in root itself or in root/train and root/test.
name: folder
root: ???
train_images: null
size: 32
mirror: true
