name: digits
root: null
train_images: null
