"""Accountable federated learning on Flower."""
