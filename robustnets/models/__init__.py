"""The architectures. Each takes (N, 3, 32, 32) floats in [0, 1] and returns logits."""
