"""One module a scenario, named as on the command line, each with `run(bench: Bench) -> None`."""
