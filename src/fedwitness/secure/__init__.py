"""Secure sums: Flower's protocol for secure aggregation, and what a site puts into it.

docs/explanation/secure-sums.md describes a round. The server's use of the sums is `server/secure_round.py`.
"""
