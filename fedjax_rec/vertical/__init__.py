"""Vertical federation: parties hold different columns of the same rows, and one can be erased."""

from fedjax_rec.vertical.calls import erase, load_run, train
from fedjax_rec.vertical.federation import Federation

__all__ = ["Federation", "erase", "load_run", "train"]
