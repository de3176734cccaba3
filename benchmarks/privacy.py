"""The figures of docs/privacy-results.md. Each run is saved in FOLDER, so it continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/privacy.py [FOLDER] [TABLE ...]

The tables are budgets, clients, amplified, central, kept, correlated, per_round, defences and audit.
"""

import sys
from pathlib import Path

import numpy as np
from measure import TWO_SIZES, print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.reports.figures import BASELINE, in_words, legend_below, panels, series
from fedjax_rec.reports.statistics import mean_and_margin, with_margin

DOCS = Path(__file__).parents[1] / "docs"
# Where mechanisms or sizes are compared, the keys that a preset would take from the data stay as they are here.
FIXED = {"model.dim": 8}
FIXED_FCF = {"method": "fcf", "rounds": 10, "model.dim": 6, "model.init_scale": 0.24, "als.alpha": 0.4, "als.l2": 0.4}
FIXED_FCF |= {
    "als.shrink": 8,
    "als.popularity": 0,
    "fcf.count_scale": 0.18,
    "fcf.l2_rare": 0.18,
}
FIXED_FCF |= {"fcf.least_share": 0, "fcf.decay": 0.5}
# Budgets for the whole run, over the range in which each mechanism goes from chance to its best.
BUDGETS = {
    "laplace": ({"privacy.mechanism": "laplace"}, [1e3, 1e4, 1e5]),
    "gaussian": (FIXED | {"privacy.mechanism": "gaussian"}, [10, 100, 1e3]),
    "privunit": (FIXED | {"privacy.mechanism": "privunit"}, [10, 100, 1e3]),
    "central-gaussian": (FIXED | {"privacy.mechanism": "central-gaussian"}, [0.1, 1, 8]),
    "central-gaussian, fcf": (FIXED_FCF | {"privacy.mechanism": "central-gaussian"}, [0.1, 1, 8]),
}
AUDITED = ["auc", "auc_popularity", "auc_both", "tpr", "tpr_popularity", "tpr_both"]


def mean(values):
    return with_margin(*mean_and_margin(values), ".3f")


def central(folder):
    base = {"privacy.mechanism": "central-gaussian", "privacy.epsilon_total": 8}
    settings = {"`calibrated-sam`": {}, "`fcf`": {"method": "fcf"}}
    settings["`fcf`, `client.half_life=8`"] = {"method": "fcf", "client.half_life": 8}
    table = fr.sweep(data="ml-100k", config=base, settings=settings, seeds=5, out=folder / "central", resume=True)
    rows = [[name, *(mean(table[table["name"] == name][x]) for x in ("hr@10", "full_ndcg@10"))] for name in settings]
    print_table(["ML-100K, central ε = 8 in all", "hr@10", "full_ndcg@10"], rows)


def audit_rows(label, table):
    return [
        [
            label,
            "none" if np.isnan(row["epsilon"]) else f"{row['epsilon']:,.0f}",
            *(f"{row[name]:.3f}" for name in ("hr@10", *AUDITED)),
        ]
        for _, row in table.iterrows()
    ]


def audit(folder):
    # With the default's clip of 1.5, these scales are no noise and ε = 10,000, 1,000, 100 and 1.
    grid = {"privacy.noise": [0, 3e-4, 3e-3, 3e-2, 3]}
    default = fr.privacy.audit(data="ml-100k", grid=grid, out=folder / "audit-default", resume=True)
    default.plot().savefig(DOCS / "audit.png")
    keys, grid = {"privacy.clip": 20}, {"privacy.noise": [0, 40]}
    fedmf = fr.privacy.audit("fedmf", "ml-100k", keys, grid=grid, out=folder / "audit-fedmf", resume=True)
    rows = audit_rows("`calibrated-sam`", default.table) + audit_rows("`fedmf`", fedmf.table)
    print_table(["Method", "ε a round", "hr@10", *AUDITED], rows)


def budgets(folder):
    settings = {
        f"{name}: {size}": {"rounds": 20} | keys | data | {"grid": {"privacy.epsilon_total": totals}}
        for size, data in TWO_SIZES.items()
        for name, (keys, totals) in BUDGETS.items()
    }
    summary = fr.sweep(settings=settings, out=folder / "budgets", resume=True).summary()
    figure, axes = panels(2, "Accuracy against ε: the default method for 20 rounds, and fcf for 10")
    for axis, size in zip(axes, TWO_SIZES, strict=True):
        for number, name in enumerate(BUDGETS):
            rows = summary[summary["name"] == f"{name}: {size}"]
            axis.semilogx(rows["epsilon_total"], rows["hr@10"], label=name, **series(number))
        axis.axhline(rows["popularity_hr@10"].iloc[0], label="popularity, no privacy", **BASELINE)
        axis.set(title=size, xlabel="ε for the run", ylabel="test HR@10", ylim=(0, 0.7))
    legend_below(figure)
    figure.savefig(DOCS / "privacy-budgets.png")
    print(summary[["name", "epsilon_total", "hr@10", "popularity_hr@10"]].round(3).to_string())


def clients(folder):
    keys = {"privacy.mechanism": "central-gaussian", "privacy.epsilon_total": 1, "privacy.delta": 1e-7}
    keys |= {"participation": 0.01, "eval.users": 5000, "privacy.accountant": "rdp"}
    default = FIXED | {"rounds": 300, "eval.every": 300}
    settings = {
        "calibrated-sam, poisson": default | {"cohort.rule": "poisson"},
        "calibrated-sam, uniform": default,
        "fcf, poisson": FIXED_FCF | {"cohort.rule": "poisson"},
    }
    grid = {"data.clients": [10_000, 30_000, 100_000, 300_000, 1_000_000]}
    summary = fr.sweep(config=keys, settings=settings, grid=grid, out=folder / "clients", resume=True).summary()
    figure, axes = panels(2, "Accuracy against the number of clients, with cohorts of 1% and a total ε of 1")
    for axis, metric in zip(axes, ("hr@10", "full_ndcg@10"), strict=True):
        for number, (name, rows) in enumerate(summary.groupby("name")):
            axis.semilogx(rows["data.clients"], rows[metric], label=name, **series(number))
        floor = rows["data.clients"], rows[f"popularity_{metric}"]
        axis.semilogx(*floor, label="popularity, no privacy", **BASELINE)
        axis.set(xlabel="clients", ylabel=f"test {in_words(metric)}", ylim=(0, None))
    legend_below(figure)
    figure.savefig(DOCS / "privacy-clients.png")
    columns = ["hr@10", "full_ndcg@10", "popularity_hr@10", "popularity_full_ndcg@10"]
    print(summary[["name", "data.clients", "epsilon_total", *columns]].round(3).to_string())


def amplified(folder):
    keys = {"privacy.mechanism": "central-gaussian", "privacy.clip": 0.1, "privacy.noise": 0.2, "audit.rounds": 1}
    keys |= {"participation": 0.1, "rounds": 30}
    grid = {"cohort.rule": ["uniform", "poisson"]}
    table = fr.privacy.audit("fedmf", "ml-100k", keys, grid=grid, out=folder / "amplified", resume=True).table
    columns = ["cohort.rule", "epsilon_total", "epsilon_lower"]
    print_table(columns, table[columns].round(2).to_numpy())


def per_round(folder):
    grid, keys = {"privacy.mechanism": ["gaussian", "privunit"]}, FIXED | {"privacy.epsilon": 32}
    table = fr.sweep(data="ml-100k", config=keys, grid=grid, seeds=3, out=folder / "per-round", resume=True)
    rows = [[f"`{name}`", mean(runs["hr@10"])] for name, runs in table.groupby("privacy.mechanism")]
    print_table(["ML-100K, local ε = 32 a round", "hr@10"], rows)


def kept(folder):
    sources = {name: {"data": name} for name in ("ml-100k", "ml-1m-order-only", "gowalla")}
    sources["60,000 synthetic clients"] = {"data.clients": 60_000, "data.items": 1500}
    central = {"privacy.mechanism": "central-gaussian"}
    settings = {"none": {}} | {str(x): central | {"privacy.epsilon_total": x} for x in (8, 1)}
    rows = []
    for number, (name, keys) in enumerate(sources.items()):
        keys = keys | {"eval.every": 15}
        summary = fr.sweep("fcf", config=keys, settings=settings, out=folder / f"kept-{number}", resume=True).summary()
        free, *private = summary["full_ndcg@10"]
        floor = summary["popularity_full_ndcg@10"].iloc[0]
        rows.append([name, f"{free:.4f}", *(f"{x:.4f} ({x / free:.0%})" for x in private), f"{floor:.4f}"])
    print_table(["Test `full_ndcg@10` of `fcf`", "No noise", "ε = 8", "ε = 1", "Popularity"], rows)


def correlated(folder):
    settings = {
        "cyclic, independent": {"privacy.mechanism": "central-gaussian", "cohort.rule": "cyclic"},
        "Poisson, independent": {"privacy.mechanism": "central-gaussian", "cohort.rule": "poisson"},
        "cyclic, correlated": {"privacy.mechanism": "correlated-gaussian"},
    }
    keys = FIXED | {"data.clients": 10_000, "rounds": 200, "eval.every": 200}
    grid = {"participation": [0.1, 0.02], "privacy.epsilon_total": [1, 8], "server.lr": [0.03, 0.1]}
    table = fr.sweep(config=keys, settings=settings, grid=grid, seeds=2, out=folder / "correlated", resume=True)
    means = table.groupby(["participation", "privacy.epsilon_total", "name", "server.lr"])[
        ["validation", "full_ndcg@10"]
    ]
    means = means.mean()
    best = means.loc[means.groupby(level=[0, 1, 2])["validation"].idxmax(), "full_ndcg@10"].droplevel(3).unstack()
    print_table(["Participation", "ε", *settings], best[list(settings)].round(3).reset_index().to_numpy())
    print(f"Two seeds differ by {table.groupby('setting_id')['full_ndcg@10'].agg(np.ptp).median():.4f}, in the median.")


def defences(folder):
    keys = FIXED | {"privacy.mechanism": "gaussian", "rounds": 30, "eval.every": 30, "eval.select": "ndcg"}
    keys |= {"attack.name": "sign-flip", "attack.scale": 100}
    noises = {"no noise": {"privacy.noise": 0}} | {f"ε = {x} a round": {"privacy.epsilon": x} for x in (1000, 100)}
    rules = ["mean", "median", "trimmed-mean"]
    grid = {"server.rule": rules, "attack.share": [0, 0.05]}
    table = fr.sweep(data="ml-100k", config=keys, settings=noises, grid=grid, out=folder / "defences", resume=True)
    hits = table.set_index(["name", "server.rule", "attack.share"])["hr@10"]
    rows = [[name, *(f"{hits[name, x, 0]:.3f} → {hits[name, x, 0.05]:.3f}" for x in rules)] for name in noises]
    print_table(["hr@10, without and with the attack", *(f"`{x}`" for x in rules)], rows)


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    tables = budgets, clients, amplified, central, kept, correlated, per_round, defences, audit
    parts = {part.__name__: part for part in tables}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1] if len(sys.argv) > 1 else "runs/privacy"))
