"""Aggregation rules: each turns one round's clipped updates into one step."""
