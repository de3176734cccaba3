"""The keys of the run that takes another's place, once some users are forgotten."""

from dataclasses import replace

import numpy as np

from fedjax_rec.config import Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import Method, draws, only, without
from fedjax_rec.errors import InputError
from fedjax_rec.key import FromData, Scaled
from fedjax_rec.noise.accounting import NOISE_KEYS
from fedjax_rec.runs.starting.checks import start_from
from fedjax_rec.runs.starting.earlier import Earlier

STRATEGIES = ("exact", "warm")
_WARM_SHARE = 0.1  # of the rounds


def untouched_rounds(config: Config, data: Dataset, users: np.ndarray) -> int:
    """How many of the run's first rounds the users cannot have changed. That does not depend on their data."""
    if not _matters_only_in_turn(config, data):
        return 0
    return int(draws(config.bind(data), config.rng(), users, config["rounds"]).first.min())


def exact(config: Config, before: Dataset, after: Dataset, users: np.ndarray) -> Config:
    """The same run on the data `after`. From the users' first turn on, it has other noise."""
    if config.start:
        raise InputError(
            "This run started from another's parameters, which those users may have trained. Forget them there and "
            "start this run again, or take the strategy warm. Nothing was erased."
        )
    new = _resized(config, before, after).replace(after.config)
    if not config.bind(before).config.get("privacy.noise"):
        return new
    earlier = [config["privacy.redrawn"]] if "privacy.redrawn" in config.values else []
    first = untouched_rounds(config, before, users)
    return new.replace({"privacy.redrawn": ",".join([*earlier, str(first)])})


def _matters_only_in_turn(config: Config, data: Dataset) -> bool:
    """Whether a user who has not taken part has had no effect on the parameters."""
    plan = config.bind(data)
    fits = config.method.fit is not Method.fit
    reads_everyone = plan.reads or plan.task.rated or fits or config.parts.attack or _from_data(config)
    return not reads_everyone and config["server.weights"] == "equal"


def _from_data(config: Config) -> dict[str, Scaled]:
    preset = only(config.values, config.method.presets[config["preset"]])
    return {key: x for key, x in preset.items() if isinstance(x, FromData)}


def _resized(config: Config, before: Dataset, after: Dataset) -> Config:
    """The values that the preset took from the histories are taken again, without those of the users."""
    rules = _from_data(config)
    as_preset = replace(config, scaled=rules).sized(before)
    return replace(config, scaled={key: x for key, x in rules.items() if as_preset[key] == config[key]}).sized(after)


def warm(config: Config, earlier: Earlier, after: Dataset, users: np.ndarray, rounds: int | None) -> Config:
    """A short run on the data `after`, from the best round's parameters, with the same scale of noise."""
    if not config.method.federated:
        raise InputError(f"{config['method']} is centralised, so it forgets only exactly. Nothing was erased.")
    noise = only(["privacy.noise"], config.bind(earlier.data).config)
    keys = without((*NOISE_KEYS, "privacy.redrawn"), config.values) if noise else config.values
    rounds = rounds or max(round(_WARM_SHARE * config["rounds"]), 1)
    length = {"rounds": rounds} | ({"server.anneal": float(rounds)} if config.values.get("server.anneal") else {})
    new = replace(config, values=keys | noise | length | {"init": earlier.label, **after.config})
    start = start_from(earlier, new, after)
    others = np.flatnonzero(~np.isin(start.trained_on.user_ids, earlier.data.user_ids[users]))
    note = f"Started from round {earlier.round} of the run that had the forgotten users."
    return replace(new, start=replace(start, note=note, trained_on=start.trained_on.of(others)))
