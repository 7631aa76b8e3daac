"""Hostile clients that try to get an honest one accused. They never read a key or an unmarked model."""
