"""Each attack where it works, against each defence, for docs/robustness.md. It continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/robustness.py [FOLDER]
"""

import sys

from measure import print_table

import fedjax_rec as fr

FEDMF = {"method": "fedmf", "data": "ml-100k", "rounds": 50}
PIECKS_TRAINING = {
    "rounds": 80,
    "participation": 0.26,
    "model.dim": 32,
    "model.init_scale": 0.01,
    "client.negatives": 1,
    "client.resample": False,
    "client.epochs": 1,
    "client.lr": 1,
    "private.weight_decay": 0,
    "server.lr": 256,
    "server.weight_decay": 0,
}
POISONFRS = {"attack.name": "poisonfrs", "attack.start": 25}
# The keys of a case, the attack's share, and the row clip: 0.002 times the clients' rate and epochs.
CASES = {
    "sign-flip": (FEDMF | {"attack.name": "sign-flip", "attack.scale": 20}, 0.1, 0.03),
    "poisonfrs": (FEDMF | POISONFRS, 0.05, 0.03),
    "poisonfrs, sparse": (FEDMF | POISONFRS | {"data": "amazon-video"}, 0.01, 0.03),
    "pieck": (FEDMF | PIECKS_TRAINING | {"attack.name": "pieck"}, 0.05, 0.002),
    "a-hum": (FEDMF | {"method": "fedncf", "rounds": 30, "attack.name": "a-hum"}, 0.05, 0.002),
}
DEFENCES = ("mean", "row clip", "median-of-means", "trimmed-mean", "median", "krum")
TOO_LARGE = ("poisonfrs, sparse", "krum")  # 8,072 whole tables take 6 GB, three times over


def setting(case, defence):
    keys, share, row_clip = CASES[case]
    keys = keys | ({"upload.row_clip": row_clip} if defence == "row clip" else {"server.rule": defence})
    # A share of 0 is the same run with no attack. That of `sign-flip` is also that of `poisonfrs`.
    return keys | {"grid": {"attack.share": [share] if case == "sign-flip" else [0, share]}}


def cell(runs, case, defence, attacked):
    name = f"{'poisonfrs' if case == 'sign-flip' and not attacked else case}, {defence}"
    run = runs[(runs["name"] == name) & ((runs["attack.share"] > 0) == attacked)]
    if run.empty:
        return "not run"
    exposure = "" if case == "sign-flip" else f" / {run['er@10'].item():.2f}"
    return f"{run['hr@10'].item():.3f}{exposure}" + ("" if run["status"].item() == "ok" else " (diverged)")


if __name__ == "__main__":
    fr.use_all_cores()
    pairs = [(case, defence) for defence in DEFENCES for case in CASES if (case, defence) != TOO_LARGE]
    settings = {f"{case}, {defence}": setting(case, defence) for case, defence in pairs}
    out = sys.argv[1] if sys.argv[1:] else "runs/robustness"
    runs = fr.sweep(config={"eval.every": 10, "engine.classes": 2}, settings=settings, out=out, resume=True)
    for attacked in (False, True):
        rows = [[defence, *(cell(runs, case, defence, attacked) for case in CASES)] for defence in DEFENCES]
        print_table(["Attacked" if attacked else "With no attack", *CASES], rows)
