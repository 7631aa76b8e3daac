"""The arithmetic of the error bound, from the ledger alone. The server and the verifier share it."""
