"""One module a command, each with `register(app)`. Heavy imports stay inside the command's body."""
