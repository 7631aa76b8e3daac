"""Tiny models of torchvision's and transformers' architectures, each taken from wrapping to a verdict."""
