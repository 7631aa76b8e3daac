"""Clipping, noise, robust aggregation, smoothing, certificates and privacy accounting."""
