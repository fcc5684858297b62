# WRN-28-10, unless model.depth and model.widen say otherwise.
name: wide_resnet
