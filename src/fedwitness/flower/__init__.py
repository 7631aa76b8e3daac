"""Flower's records and grids as the other packages need them, and all that we use of its internals."""
