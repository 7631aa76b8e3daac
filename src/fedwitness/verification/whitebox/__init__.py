"""Tracing a model whose weights are at hand."""
