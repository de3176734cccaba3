"""Open a data source: `synthetic`, a name, a path, a DataFrame or a sparse matrix."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from ..candidates import with_given_candidates
from ..dataset import Dataset
from ..features.attaching import with_features
from ..hashing import hash_ids, mix
from ..ratings import in_range
from ..readers.files import read_path
from ..readers.frames import id_notes, read_table
from ..readers.matrices import read_matrix
from ..readers.records import read_frame
from ..silos import with_dealt_silos, with_named_silos
from ..split import Log, before_the_end, split
from .named import NAMED, locate
from .synthetic import generate, with_ratings

SYNTHETIC = "synthetic"
DATAFRAME = "<DataFrame>"
MATRIX = "<sparse matrix>"
_SAMPLE = 5  # the hash that picks users


def open_source(config: KeyValues, given: Any = None) -> Dataset:
    """Read and split the source that the `data.*` keys describe. `given` is the DataFrame or the matrix."""
    config = {key: value for key, value in config.items() if key.startswith("data.")}
    log = before_the_end(read_log(config, given), config)
    generated = config["data.source"] == SYNTHETIC
    log = in_range(log, config)
    if not generated:
        log = replace(log, notes=(*log.notes, *id_notes(log)))
    if config["data.split"] == "none":
        log = replace(log, candidates={})
    data = with_features(with_given_candidates(split(log, config), log), config)
    if log.silos is not None:
        data = with_named_silos(data, log.silos)
    if not generated and "data.clients" in config:
        return sampled(data, config["data.clients"])
    return with_dealt_silos(data, config) if config.get("data.silos") else data


def read_log(config: dict[str, Any], given: Any = None) -> Log:
    """All of a source's rows. A path in `config` becomes absolute."""
    source = config["data.source"]
    if "data.forgotten" in config:
        raise InputError(
            "These are the keys of a run that has forgotten users, whom its source would bring back. "
            "Use the run's own data as it is: in Python, fr.load_run(DIR).data."
        )
    if config.get("data.retrained") in ("time", "new-items"):
        raise InputError("These are the keys of a retrained run, whose users an earlier split chose. Retrain that run.")
    if given is not None:
        log = read_table(read_frame(given) if isinstance(given, pd.DataFrame) else read_matrix(given, config), config)
    elif source in (DATAFRAME, MATRIX):
        raise InputError(f"This configuration was made from a {source[1:-1]}. Pass the data again.")
    elif source == SYNTHETIC:
        log = generate(config["data.clients"], config["data.items"], config["data.seed"], config.get("data.follow"))
        if config["data.feedback"] == "ratings":
            log = with_ratings(log, config["data.seed"])
    elif source in NAMED:
        path = locate(source)
        member = config["data.file"] or (Path(NAMED[source].path).name if path.suffix == ".zip" else "")
        log = read_path(path, {**config, "data.file": member})
    else:
        path = Path(os.path.expanduser(source))
        if not os.path.exists(path) and os.path.exists(f"{path}.train.rating"):  # as NCF's own option names it
            path = Path(f"{path}.train.rating")
        if not source or not os.path.exists(path):
            raise InputError(f"No file {source}. Give a path, or one of: {', '.join([SYNTHETIC, *NAMED])}.")
        log = read_path(path, config)
        config["data.source"] = str(path.absolute())
    return log


def sampled(data: Dataset, clients: int) -> Dataset:
    """So many of the users, by a hash of their ids, so that a larger sample contains a smaller one."""
    if clients > data.users:
        raise InputError(f"data.clients={clients:,} is above the data's {data.users:,} users.")
    few = data.of(np.sort(mix(data.seed, _SAMPLE, hash_ids(data.user_ids)).argsort()[:clients]))
    if data.has_held_out and not (len(few.validation.items) and len(few.test.items)):
        raise InputError(f"The sample of data.clients={clients} has nobody to validate or to test. Take more users.")
    note = f"took a sample of {clients:,} of the {data.users:,} users, and the whole catalogue"
    few = replace(few, notes=(*data.notes, note), config={**data.config, "data.clients": clients})
    return with_dealt_silos(few, few.config) if few.config.get("data.silos") else few
