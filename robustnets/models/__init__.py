"""The architectures. Each takes (N, 3, height, width) floats in [0, 1] and returns logits."""
