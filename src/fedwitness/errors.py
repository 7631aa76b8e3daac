"""The failures that a user can act on, each with its exit code."""

# The exit codes are public. Python gives 1 for a crash and Click gives 2 for misuse; ours follow on.
EXIT_BUG = 1
EXIT_NOBODY_TRACED = 3


class FedwitnessError(Exception):
    """Base of every error whose message is written for the user. `exit_code` is the command line's."""

    exit_code = EXIT_BUG


class InputError(FedwitnessError):
    """A file, setting, model or address cannot be used as given."""

    exit_code = 2


class EvidenceError(FedwitnessError):
    """A ledger, key or stored model fails its check."""

    exit_code = 4
