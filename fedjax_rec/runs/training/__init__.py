"""The loop over rounds, with its validations and checkpoints."""
