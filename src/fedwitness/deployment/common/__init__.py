"""What the operator and the sites both read: addresses, keys, kits and the roster."""
