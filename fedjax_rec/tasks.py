"""What a client may train on. A method names one of these in `task`."""

from fedjax_rec.engine import Decoys, Implicit, NextItem, Ratings, Star

__all__ = ["Decoys", "Implicit", "NextItem", "Ratings", "Star"]
