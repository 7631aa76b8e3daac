"""Setting a federation up, and checking that set-up."""
