"""Erasing a party from a vertical federation: the tables and figures of docs/papers/unlearning.md."""

import shutil

import pandas as pd
from page import Page, by_seed, cell

import fedjax_rec as fr

CASE = ["strategy", "joined", "optimizer"]
OPTIMIZERS = ("sgd", "adam", "hybrid")
BASELINE = "scratch", 0, "sgd"
# `scratch` does the same work whenever the party joined.
SHOWN = [("scratch", 0), *((strategy, joined) for strategy in ("rollback", "warm") for joined in (0, 0.5, 0.8))]


def measure(page, seed):
    data, keys = page.either(("ml-100k", {}), ("synthetic", {"data.rows": 1000, "epochs": 4}))
    report = fr.unlearn(data, keys, seeds=[seed])
    if seed == 0:
        report.plot().savefig(page.runs / "curves.png")
    return pd.merge(report.table, report.forgetting, how="left", on=[*CASE, "seed"])


def by_optimizer(page, name, runs, column, form):
    values = by_seed(runs, CASE, column)
    rows = [
        [f"`{strategy}`", "any" if strategy == "scratch" else f"{joined:.0%}"]
        + [cell(values.loc[strategy, joined, x], form) for x in OPTIMIZERS]
        for strategy, joined in SHOWN
    ]
    page.table(name, ["Strategy", "Joined at", *(f"`{x}`" for x in OPTIMIZERS)], rows)
    return values


def speed(page, runs):
    by_optimizer(page, "seconds", runs, "seconds", ".2f")
    speedups = by_seed(runs, CASE, "speedup")
    early = {f"joined at {x:.0%}": speedups.loc["rollback", x, "hybrid"] for x in (0, 0.5)}
    page.claim(
        "Retraining is faster than the baseline's", "speed-up of `rollback` with `hybrid`", early, ".1f", above=1
    )
    late = {"joined at 80%": speedups.loc["rollback", 0.8, "hybrid"]}
    page.claim("It is up to 6.3 times as fast", "the same speed-up", late, ".1f", above=6.3)
    epochs = by_seed(runs, CASE, "epochs").loc["scratch", 0]
    saved = {f"over `{x}`": epochs.loc[x] - epochs.loc["hybrid"] for x in ("sgd", "adam")}
    page.claim("The hybrid optimiser speeds it up", "epochs saved from scratch", saved, "+.1f", above=0)


def accuracy(page, runs):
    aucs = by_optimizer(page, "accuracy", runs, "test_auc", ".3f")
    lost = {f"joined at {x:.0%}": aucs.loc[BASELINE] - aucs.loc["rollback", x, "hybrid"] for x in (0, 0.5, 0.8)}
    page.claim(
        "The loss of accuracy is negligible", "test AUC lost; negligible is under 0.005", lost, "+.4f", below=0.005
    )


def secrets(page, runs):
    planted = runs[runs["secret_auc"].notna() & (runs["optimizer"] == "sgd")]
    first = planted.groupby("seed").first()
    rows = [["one that never had the party", cell(first["never_had_auc"], ".2f")]]
    rows += [[f"after `{name}`", cell(x["secret_auc"], ".2f")] for name, x in planted.groupby("strategy", sort=False)]
    rows.append(["the party dropped, with no retraining", cell(first["only_dropped_auc"], ".2f")])
    page.table("secrets", ["Model", "`secret_auc`"], rows)


if __name__ == "__main__":
    page = Page(__file__, __doc__, seeds=5)
    runs = page.kept("erasures", lambda seed: measure(page, seed))
    for experiment in (speed, accuracy, secrets):
        experiment(page, runs)
    shutil.copy(page.runs / "curves.png", page.picture("curves"))
    page.write()
