"""Where fedwitness meets Flower: the two strategy wrappers, and all that we use of its internals."""
