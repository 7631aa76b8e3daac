"""Hostile clients: leakers who wash a copy, and forgers who frame another client."""
