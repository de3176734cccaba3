"""Equal tuning on 20 silos. FedAPM's and FedDecomp's scripts share these runs with benchmarks/silos.py.

Each method gets four trials on validation with seed 0: two learning rates, times two values of one more key. The best
trial is then run with the other seeds.
"""

from dataclasses import dataclass

import pandas as pd

import fedjax_rec as fr

METRIC = "full_ndcg@10"
ALPHAS = ("100", "1", "0.1")
# Fewer rounds and negatives than the preset has, since there are over 200 runs.
DATA = {
    "ml-100k": {"client.negatives": 4, "rounds": 40},
    "ml-1m-order-only": {"client.negatives": 4, "rounds": 20, "eval.every": 4},
}
# For each method, the multiples of its preset's learning rate and of one more key that are tried too.
TRIED = {
    "local": {"client.lr": 2, "private.weight_decay": 0.3},
    "fedmf": {"client.lr": 0.5, "private.weight_decay": 3},
    "fedprox": {"client.lr": 0.5, "prox.mu": 0.1},
    "fedalt": {"client.lr": 0.5, "private.weight_decay": 3},
    "fedapm": {"client.lr": 2, "admm.penalty": 0.3},
    "feddecomp": {"client.lr": 0.5, "buffer.lr": 3},
}
NAMES = {
    "local": "each alone",
    "fedmf": "FedAvg and FedSim",
    "fedprox": "FedProx",
    "fedalt": "FedAlt",
    "fedapm": "FedAPM",
    "feddecomp": "FedDecomp",
}


@dataclass
class Tuned:
    keys: dict  # the winning trial's
    scores: pd.Series  # its test metric, by seed


def tune(folder, data, keys, method, seeds):
    keys = keys | {"method": method}
    hyper = fr.build(data=data, config=keys).hyper
    preset = {key: float(f"{hyper[key]:.6g}") for key in TRIED[method]}  # the simulator holds 32-bit numbers
    grid = {key: [value, TRIED[method][key] * value] for key, value in preset.items()}
    trials = fr.sweep(data=data, config=keys, grid=grid, out=folder / method / "trials", resume=True)
    best = trials.loc[[trials["validation"].idxmax()]]
    keys |= {key: best[key].item() for key in grid}
    others = fr.sweep(data=data, config=keys, seeds=range(1, seeds), out=folder / method / "seeds", resume=True)
    return Tuned(keys, pd.concat([best, others]).set_index("seed")[METRIC])


def partition(page, name, alpha):
    return page.load(name, {"data.silos": page.either(20, 3), "data.silo_alpha": float(alpha)})


def tuned_cases(page, methods):
    """For each data set and α, each method's `Tuned`."""
    cases = {}
    for name in page.either(DATA, ["ml-100k"]):
        keys = DATA[name] | page.rounds(DATA[name]["rounds"])
        for alpha in page.either(ALPHAS, ALPHAS[1:]):
            data = partition(page, name, alpha)
            folder = page.out / "silos" / name / alpha
            cases[name, alpha] = {method: tune(folder, data, keys, method, seeds=3) for method in methods}
    return cases


def by_participation(page, data, tuned):
    """Each method's tuned keys with fewer silos in a round, as one sweep."""
    settings = {NAMES[method]: x.keys for method, x in tuned.items()}
    grid = {"participation": page.either([0.1, 0.3, 0.5], [0.3])}
    return page.sweep("participation", data, {}, settings=settings, grid=grid)
