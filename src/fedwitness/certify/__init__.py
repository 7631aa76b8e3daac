"""Defences against poisoning, and the certificates that a run's ledger supports."""
