"""The limits on a client's part in a round: the server applies them, and certificates rely on them."""
