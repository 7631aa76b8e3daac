"""What the server does to the updates: clipping, capping their weights, the geometric median."""
