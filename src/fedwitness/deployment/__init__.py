"""A federation across machines, on Flower's SuperLink and SuperNodes."""
