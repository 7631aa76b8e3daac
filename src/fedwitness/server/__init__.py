"""The Flower strategies and ServerApp: mark, record, send, screen, aggregate."""
