"""Certificates for recorded runs: what the ledger says happened, put to the mathematics in `certify`."""
