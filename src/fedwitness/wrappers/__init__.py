"""The two strategy wrappers, which put an existing Flower app on the round engine."""
