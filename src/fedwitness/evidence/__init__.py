"""The run folder and its ledger: what a verdict or a certificate rests on."""
