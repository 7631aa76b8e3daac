"""The bounds behind the certificates. Numbers in, numbers out: no run, model or data."""
