"""The keys of the run that takes another's place, once some users are forgotten."""

from dataclasses import replace

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.data.forgetting import Erasure
from fedjax_rec.engine import only, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import Scaled
from fedjax_rec.noise.accounting import NOISE_KEYS
from fedjax_rec.runs.starting.checks import inherited_from
from fedjax_rec.runs.starting.earlier import Earlier

STRATEGIES = ("exact", "warm")
_WARM_SHARE = 0.1  # of the rounds


def exact(config: Config, before: Dataset, after: Dataset) -> Config:
    """The same run on the data `after`."""
    if config.start:
        raise InputError(
            "This run started from another's parameters, which those users may have trained. Forget them there and "
            "start this run again, or take the strategy warm. Nothing was erased."
        )
    return _resized(config, before, after).on_other_data(after)


def _resized(config: Config, before: Dataset, after: Dataset) -> Config:
    """The values that the preset took from the data are taken again, without the users and their items."""
    preset = only(config.values, config.preset)
    rules = {key: x for key, x in preset.items() if isinstance(x, Scaled)}
    # A stored run with noise may have taken them from the real histories.
    variants = config.values, without(NOISE_KEYS, config.values)
    as_preset = [replace(config, scaled=rules, values=values).sized(before) for values in variants]
    taken = {key: x for key, x in rules.items() if any(sized[key] == config[key] for sized in as_preset)}
    return replace(config, scaled=taken).sized(after)


def warm(config: Config, earlier: Earlier, after: Dataset, erasure: Erasure, rounds: int | None) -> Config:
    """A short run on the data `after`, from the best round's parameters, with the same scale of noise."""
    if not config.method.federated:
        raise InputError(f"{config['method']} is centralised, so it forgets only exactly. Nothing was erased.")
    noise = only(["privacy.noise"], config.bind(earlier.data).config)
    keys = without(NOISE_KEYS, config.values) if noise else config.values
    rounds = rounds or max(round(_WARM_SHARE * config["rounds"]), 1)
    length = {"rounds": rounds} | ({"server.anneal": float(rounds)} if config.values.get("server.anneal") else {})
    new = replace(config, values=keys | noise | length | {"init": earlier.label}).on_other_data(after)
    start = inherited_from(earlier, new, after)
    note = f"Started from round {earlier.round} of the run that had the forgotten users."
    return replace(new, start=replace(start, note=note, trained_on=erasure.from_start(start.trained_on)))
