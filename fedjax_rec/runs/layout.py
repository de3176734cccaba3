"""The files of a run's folder."""

from fedjax_rec.config import CONFIG
from fedjax_rec.storage import RUN

from .results.by_client import CLIENTS
from .results.files import RESULT_FILES, ROUNDS

DATA = "data.npz"
START = "start.npz"
SKEW_FILES = "skew.csv", "skew.png", "clients.png", "contraction.json"
FILES = RUN.record, DATA, START, CONFIG, ROUNDS, CLIENTS, *RESULT_FILES, *SKEW_FILES  # beside its checkpoints
