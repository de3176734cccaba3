"""The accuracy figures of docs/silos.md. Each run is saved in FOLDER, so it continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/silos.py [FOLDER] [DATA:ALPHA ...]

Each method gets four trials on validation with seed 0: two learning rates, times two values of one more key. The best
is tested with three seeds. With cases such as ml-100k:0.1 it trains those alone, so that several cores can share them.
"""

import sys
from pathlib import Path

import pandas as pd
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.reports.figures import legend_below, panels
from fedjax_rec.reports.statistics import mean_and_margin, with_margin
from fedjax_rec.runs.planning.prepare import prepare

METRIC = "full_ndcg@10"
ALPHAS = ("100", "1", "0.1")
# Fewer rounds and negatives than the preset has, since there are over 200 runs.
DATA = {
    "ml-100k": {"client.negatives": 4, "rounds": 40},
    "ml-1m-order-only": {"client.negatives": 4, "rounds": 20, "eval.every": 4},
}
TITLES = {"ml-100k": "ML-100K", "ml-1m-order-only": "ML-1M"}
# Each row's method, and its second key with the multiple of the preset's value that is tried too.
DECAY = "private.weight_decay", 3
ROWS = {
    "each alone": ("local", "private.weight_decay", 0.3),
    "averaging, and FedSim": ("fedmf", *DECAY),
    "FedProx": ("fedprox", "prox.mu", 0.1),
    "FedAlt": ("fedalt", *DECAY),
    "FedAPM": ("fedapm", "admm.penalty", 0.3),
    "FedDecomp": ("feddecomp", "buffer.lr", 3),
}


def tested(folder, data, keys, method, key, multiple):
    """A row for each seed."""
    keys = keys | {"method": method}
    preset, data = prepare([dict(data.config), keys], data)
    rate = preset["client.lr"]
    grid = {
        "client.lr": [rate, 2 * rate if method in ("local", "fedapm") else rate / 2],
        key: [preset[key], multiple * preset[key]],
    }
    trials = fr.sweep(data=data, config=keys, grid=grid, out=folder / "trials", resume=True)
    best = trials.loc[[trials["validation"].idxmax()]]
    chosen = {name: best[name].item() for name in grid}
    return pd.concat([best, fr.sweep(data=data, config=keys | chosen, seeds=[1, 2], out=folder / "seeds", resume=True)])


def case(folder, name, alpha):
    """The runs of each method at one α, or of central training."""
    silos = {"data.silos": 1} if alpha == "central" else {"data.silos": 20, "data.silo_alpha": float(alpha)}
    data = fr.load(name, silos)
    rows = {"central": ("fedmf", *DECAY)} if alpha == "central" else ROWS
    return {row: tested(folder / name / alpha / x[0], data, DATA[name], *x)[METRIC] for row, x in rows.items()}


def report(folder):
    figure, axes = panels(2, "Accuracy against how unlike 20 silos are")
    for axis, name in zip(axes, DATA, strict=True):
        found = {alpha: case(folder, name, alpha) for alpha in ALPHAS}
        central = case(folder, name, "central")["central"]
        rows = [[row, *(with_margin(*mean_and_margin(x[row])) for x in found.values())] for row in ROWS]
        rows.append(["central", *[with_margin(*mean_and_margin(central))] * len(ALPHAS)])
        print_table([TITLES[name], *(f"α = {alpha}" for alpha in ALPHAS)], rows)
        for row, marker in zip(ROWS, "ovs^DP", strict=True):
            axis.plot(ALPHAS, [x[row].mean() for x in found.values()], marker=marker, fillstyle="none", label=row)
        axis.axhline(central.mean(), color="grey", linestyle="--", label="central")
        axis.set(title=TITLES[name], xlabel="α (lower is less alike)", ylabel="test full NDCG@10")
    legend_below(figure)
    figure.savefig(Path(__file__).parents[1] / "docs" / "silos.png")


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/silos")
    for asked in sys.argv[2:]:
        print(asked, {row: round(x.mean(), 4) for row, x in case(folder, *asked.split(":")).items()}, flush=True)
    if not sys.argv[2:]:
        report(folder)
