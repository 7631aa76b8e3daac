"""Differential privacy: accounting, TopAgg and private synthetic images."""
