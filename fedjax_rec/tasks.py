"""What a client may train on. A method names one of these in `task`."""

from fedjax_rec.engine import Implicit, NextItem, Star

__all__ = ["Implicit", "NextItem", "Star"]
