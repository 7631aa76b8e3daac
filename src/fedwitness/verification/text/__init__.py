"""Tracing a language model from the text that it writes."""
