"""The round engine: mark, record, send, screen, aggregate."""
