"""DataLens with the networks and loop that its authors published, to measure ours against."""
