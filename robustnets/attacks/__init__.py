"""Our adaptive attacks, and the bridge to torchattacks."""
