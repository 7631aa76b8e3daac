"""Find the run's tensors among a file's by their values, whatever their names and layout.

The search is given a `Template` and the file's tensors, and nothing else. It cannot import a key or a code.
So it may choose among any number of candidates at no cost to the error bound: a wrong choice can lose a
trace, but cannot fake one.
"""
