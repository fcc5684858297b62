name: preact_resnet18
