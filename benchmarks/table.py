"""Every method on the same splits and candidates: the tables of docs/comparison.md.

    FEDJAX_REC_DATA=... python benchmarks/table.py [FOLDER]

Each run is saved in FOLDER (runs/table) as it ends, so the same command continues after an interruption.
"""

import sys
from pathlib import Path

import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.reports.statistics import with_margin

DEFAULT, NO_NOISE = "calibrated-sam", {"privacy.noise": 0}
REFERENCES = ["popularity", "ease", "central-mf"]
METRICS = ["hr@10", "ndcg@10", "full_hr@10", "full_ndcg@10"]


def plain(methods):
    return [(method, {}) for method in methods]


EVERY = [(DEFAULT, {}), (DEFAULT, NO_NOISE), *plain(name for name in fr.methods.METHODS if name != DEFAULT)]
FEW = plain([DEFAULT, "pfedclr", "fedmf", *REFERENCES])
PAPER = [(m, {"protocol": p}) for m in ("pfedclr", "pfedrec", "fedmf") for p in ("published", "strict")]
# The data, the preset, the number of seeds, and the rows.
TABLES = [
    ("ml-100k", "tuned", 5, EVERY),
    *((name, "tuned", 3, FEW) for name in ("filmtrust", "lastfm-2k", "amazon-video", "ml-1m-order-only")),
    ("ml-100k", "paper", 3, PAPER),
]


def runs(folder, data, preset, seeds, method, keys):
    name = "_".join([data.config["data.source"], preset, method, *(f"{key}={value}" for key, value in keys.items())])
    seeds = 1 if method in REFERENCES[:2] else seeds  # these draw no random numbers
    return fr.sweep(method, data, keys, preset=preset, seeds=seeds, out=folder / name, resume=True)


def row(method, keys, table):
    summary = table.summary().iloc[0]
    label = ", ".join(f"`{text}`" for text in (method, *(f"{key}={value}" for key, value in keys.items())))
    label += f" ({summary['diverged']} diverged)" if summary["diverged"] else ""
    traffic = table[["bytes_upload_per_client", "bytes_private_per_client"]].iloc[0].astype(float)
    return [
        label,
        *(with_margin(summary[metric], summary[f"{metric}_ci"], ".3f") for metric in METRICS),
        *("" if np.isnan(count) else f"{count / 1000:,.1f}" for count in traffic),
    ]


def main(folder):
    fr.use_all_cores()
    print_machine()
    for name, preset, seeds, cases in TABLES:
        data = fr.load(name)
        rows = [row(*case, runs(folder, data, preset, seeds, *case)) for case in cases]
        print_table([f"{name}, `{preset}`", *METRICS, "kB sent", "kB kept"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/table"))
