"""Load a suspect, align it, score it, decide and report. Needs neither Flower nor Ray."""
