"""Safe files: the output folder, checkpoints, and the identity of what is stored."""

from .code import digest, names_in
from .datasets import load_dataset, save_dataset
from .folder import LOCK, SUMMARY_FORMAT, UNREADABLE, Folder, Lock, Output, forms_of, log, newest, opened_archive
from .migrations import (
    IMPLIED_OF_DATA,
    LATER_KEYS,
    completed,
    epsilon_checked,
    note_kinds,
    rank_numbers,
    run_record,
    same_value,
    short_label,
    sweep_record,
    tuning_record,
    with_totals,
)
from .snapshot import Arrays, as_dtype, from_arrays, leaf_name, to_arrays, under
from .store import OVER_TIME, RUN, SWEEP, TUNING, VERTICAL, Identity, devices_in_words, environment
