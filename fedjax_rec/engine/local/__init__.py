"""One client's work: negatives, losses, steps and optimisers."""
