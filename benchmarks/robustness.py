"""Attacks against defences, from one sweep: the table of docs/robustness.md. It continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/robustness.py [FOLDER]
"""

import sys

from measure import print_table

import fedjax_rec as fr

ROUNDS = 50
ATTACKS = {
    "none": {"attack.name": "a-hum", "attack.share": 0},  # no fake client, but the target's exposure is measured
    "sign-flip": {"attack.name": "sign-flip", "attack.share": 0.1, "attack.scale": 20},
    "a-hum": {"attack.name": "a-hum"},
    "pieck": {"attack.name": "pieck"},
    "poisonfrs": {"attack.name": "poisonfrs", "attack.start": ROUNDS // 2},
}
DEFENCES = {
    "mean": {},
    "upload.row_clip=0.03": {"upload.row_clip": 0.03},
    **{rule: {"server.rule": rule} for rule in ("median-of-means", "trimmed-mean", "median", "krum")},
}


def cell(runs):
    exposure = f" / {runs['er@10'].mean():.2f}" if runs["er@10"].notna().any() else ""
    return f"{runs['hr@10'].mean():.3f}{exposure}" + (" (diverged)" if (runs["status"] != "ok").any() else "")


if __name__ == "__main__":
    fr.use_all_cores()
    settings = {f"{a}, {d}": attack | defence for d, defence in DEFENCES.items() for a, attack in ATTACKS.items()}
    out = sys.argv[1] if sys.argv[1:] else "runs/robustness"
    runs = fr.sweep("fedmf", "ml-100k", settings=settings, seeds=3, rounds=ROUNDS, out=out, resume=True)
    rows = [[f"`{d}`", *(cell(runs[runs["name"] == f"{a}, {d}"]) for a in ATTACKS)] for d in DEFENCES]
    print_table(["`hr@10` / `er@10`", *(f"`{name}`" for name in ATTACKS)], rows)
    print(f"\nThe largest deviation of hr@10 over seeds is {runs.groupby('name')['hr@10'].std().max():.3f}.")
    print(f"Training took {runs['round_s'].sum() * ROUNDS / 60:.0f} minutes.")
