"""Safe files: the output folder, checkpoints, and the identity of what is stored."""
