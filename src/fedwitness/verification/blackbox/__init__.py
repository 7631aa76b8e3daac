"""Tracing a model that can only be queried."""
