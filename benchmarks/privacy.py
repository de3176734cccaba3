"""The figures of docs/privacy.md. Each run is saved in FOLDER, so the same command continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/privacy.py [FOLDER] [central] [audit] [pfedclr] [clients]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.reports.figures import panels
from fedjax_rec.reports.statistics import mean_and_margin, with_margin

DOCS = Path(__file__).parents[1] / "docs"
CLIENTS = [1000, 10_000, 100_000]
# Budgets for the whole run, over the range in which each mechanism goes from chance to its best.
BUDGETS = {"laplace": [1e3, 1e4, 1e5], "gaussian": [10, 300, 1e4], "central-gaussian": [0.1, 1, 8]}
AUDITED = ["auc", "auc_popularity", "auc_both", "tpr", "tpr_popularity", "tpr_both"]


def mean(values):
    return with_margin(*mean_and_margin(values), ".3f")


def central(folder):
    rows = []
    for name, seeds in (("ml-100k", 5), ("ml-1m-order-only", 1)):
        keys = {"privacy.mechanism": "central-gaussian", "privacy.epsilon_total": 8}
        table = fr.sweep(data=name, config=keys, seeds=seeds, out=folder / f"central-{name}", resume=True)
        popularity = table.summary()["popularity_hr@10"].iloc[0]
        rows.append([name, seeds, mean(table["hr@10"]), mean(table["ndcg@10"]), f"{popularity:.3f}"])
    print_table(["ε = 8 in all", "Seeds", "hr@10", "ndcg@10", "Popularity's hr@10"], rows)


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


def pfedclr(folder):
    grid = {"protocol": ["published", "strict"], "privacy.noise": [0, 0.5]}
    rows = []
    for preset in ("paper", "tuned"):
        out = folder / f"pfedclr-{preset}"
        table = fr.privacy.audit("pfedclr", "ml-100k", grid=grid, preset=preset, out=out, resume=True).table
        for _, row in table.iterrows():
            hits = f"{row['hr@10']:.3f}" if row["status"] == "ok" else row["status"]
            rows.append(
                [
                    f"`{preset}`",
                    f"`{row['protocol']}`",
                    row["privacy.noise"],
                    hits,
                    f"{row['auc']:.3f}",
                    f"{row['tpr']:.3f}",
                ]
            )
    print_table(["Preset", "Protocol", "λ", "hr@10", "auc", "tpr"], rows)


def clients(folder):
    figure, axes = panels(3, "The default method on synthetic clients: 1,000 items, 30 rounds, one seed")
    for axis, (mechanism, budgets) in zip(axes, BUDGETS.items(), strict=True):
        keys = {"privacy.mechanism": mechanism, "rounds": 30, "eval.users": 5000}
        grid = {"data.clients": CLIENTS, "privacy.epsilon_total": budgets}
        summary = fr.sweep(config=keys, grid=grid, out=folder / f"clients-{mechanism}", resume=True).summary()
        for count, rows in summary.groupby("data.clients"):
            axis.semilogx(rows["privacy.epsilon_total"], rows["hr@10"], "o-", label=f"{count:,} clients")
        axis.axhline(summary["popularity_hr@10"].iloc[-1], color="grey", linestyle="--", label="popularity, no privacy")
        axis.set(title=mechanism, xlabel="ε for the run", ylabel="test HR@10", ylim=(0, 0.7))
        print(pd.pivot_table(summary, "hr@10", "data.clients", "privacy.epsilon_total").round(3))
    axes[0].legend(frameon=False, fontsize="small")
    figure.savefig(DOCS / "privacy-clients.png")


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    parts = {part.__name__: part for part in (central, audit, pfedclr, clients)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1] if len(sys.argv) > 1 else "runs/privacy"))
