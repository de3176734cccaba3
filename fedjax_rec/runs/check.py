"""`fr.check`."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_rec.config import Config, ConfigSource, resolve
from fedjax_rec.data import FEATURE_KEYS, Dataset, ItemLists, check_ordered
from fedjax_rec.errors import InputError
from fedjax_rec.key import Layer

from .planning import DataSource, MethodSource, gather_layers, loaded
from .planning.vetting import checked, differences, looking_ahead, misspelt_hooks, outcome, schedule_fault

_TINY = {"data.clients": 12, "data.items": 400}


def check(method: MethodSource = None, data: DataSource = None, config: ConfigSource = None, **keys: Any) -> None:
    """Run a method for two rounds on tiny data, and raise `InputError` if its result depends on what it must not.

    It looks for a dependence on padding, on tiles, on how clients are grouped into chunks and devices, and on the
    held-out items; for a sequence model that looks ahead; for NaN; and for a misspelt hook.
    If all is well, it prints what it checked.
    The arguments are `fr.run`'s, so it checks your own parts too.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        **keys: keys that override `config`.

    Examples:
        >>> fr.check(fr.methods.FedMF)
    """
    layers = gather_layers(method, data, config, keys)
    resolved = resolve(layers if data is not None else [_TINY | _needs(resolve(layers)), *layers])
    if fault := " ".join(misspelt_hooks(resolved)):
        raise InputError(fault)
    resolved, dataset = loaded(resolved, data, new=False)
    if data is None:  # any order will do for a method that reads ages
        dataset = replace(
            dataset, order=np.arange(len(dataset.train.items)) - dataset.train.starts[dataset.train.owners()]
        )
    if resolved.parts.attack and data is None and "attack.share" not in resolved.given:
        resolved = resolved.replace({"attack.share": 0.25})  # or so few clients would have no fake one
    resolved.bind(dataset).check()
    if resolved.task.ordered:
        check_ordered(dataset, resolved["method"])
    if ahead := looking_ahead(resolved, dataset):
        raise InputError(ahead)
    bounds = [int(dataset.train.sizes.max())]
    name = resolved["method"]
    plain = outcome(resolved, dataset, bounds, finite=True)
    if changed := differences(plain, outcome(resolved, dataset, bounds)):
        raise InputError(f"{name} gives another {changed} each time. Draw random numbers from client.key(name).")
    if changed := differences(plain, outcome(resolved, _with_other_held_out(dataset), bounds)):
        raise InputError(
            f"{name}'s {changed} depends on the held-out items. Use protocol=strict, and read no data but `fit`'s."
        )
    if padded := schedule_fault(resolved, dataset):
        raise InputError(padded)
    if changed := differences(
        plain, outcome(resolved.replace({"engine.chunk_rows": 1, "devices": 1}), dataset, bounds)
    ):
        raise InputError(
            f"{name}'s {changed} depends on how clients are grouped into chunks and devices. An aggregator's `add` "
            "must add up, in any order, and pass over uploads of weight 0. Draw random numbers from client.key(name)."
        )
    causal = " No step looks ahead." if resolved.task.ordered else ""
    tiles = " Tiles give what size classes give." if resolved.bind(dataset).tiled else ""
    print(
        f"{checked(resolved)} passed, on two rounds of {dataset.users:,} clients. No hook looks misspelt. "
        "Its parameters, loss and scores are finite. Its result repeats, and does not depend on the held-out items, "
        f"on padding, or on chunks and devices.{causal}{tiles} This does not show that it learns."
    )


def _needs(config: Config) -> Layer:
    """The keys that give the tiny data all that a method might read."""
    return dict.fromkeys(FEATURE_KEYS, "synthetic") | ({"data.feedback": "ratings"} if config.task.rated else {})


def _with_other_held_out(data: Dataset) -> Dataset:
    """Each user holds out two other items that are not in their history, with ratings out of all range."""
    rng = np.random.default_rng(0)
    users = np.arange(data.users)
    other = np.array(
        [rng.permutation(np.setdiff1d(np.arange(data.items), data.train[user]))[:2] for user in range(data.users)]
    )
    validation, test = (ItemLists.from_pairs(users, column, data.users) for column in other.T)
    changed = replace(data, validation=validation, test=test, candidates={}, whole_order=None)
    if data.ratings is None:
        return changed
    ratings = np.full(len(changed.touched.items), 2 * np.abs(data.ratings).max())
    ratings[np.isin(changed.touched.pairs(), data.train.pairs())] = data.ratings_of(data.train)
    return replace(changed, ratings=ratings)
