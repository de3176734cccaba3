"""Vertical federation: parties hold different columns of the same rows, and one can be erased."""

from .calls import erase, load_run, train
from .federation import Federation

__all__ = ["Federation", "erase", "load_run", "train"]
