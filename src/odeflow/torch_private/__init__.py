"""Every use of PyTorch's private interfaces, so that a new release breaks one place."""
