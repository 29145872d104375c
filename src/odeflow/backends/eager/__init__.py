"""The reference backend: any field, in ordinary PyTorch operations."""
