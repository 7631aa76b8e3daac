"""The operator's server: the public port, Flower's SuperLink and the round loop."""
