"""Attacks on our own guarantees, and the benchmarks behind every figure."""
