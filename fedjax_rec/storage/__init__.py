"""Safe files: the output folder, checkpoints, and the identity of what is stored."""

from fedjax_rec.storage.code import digest, names_in
from fedjax_rec.storage.datasets import load_dataset, save_dataset
from fedjax_rec.storage.environment import devices_in_words
from fedjax_rec.storage.folder import SUMMARY_FORMAT, UNREADABLE, Folder, Kind, Output, newest
from fedjax_rec.storage.identity import Identity
from fedjax_rec.storage.migrations import (
    completed,
    note_kinds,
    rank_numbers,
    run_record,
    short_label,
    sweep_record,
    tuning_record,
    with_totals,
)
from fedjax_rec.storage.snapshot import Arrays, from_arrays, leaf_name, to_arrays
