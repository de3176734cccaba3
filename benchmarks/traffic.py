"""Accuracy against bytes, from one sweep: the figure of docs/compression.md. It continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/traffic.py [FOLDER]
"""

import sys
from pathlib import Path

from measure import TWO_SIZES, print_table

import fedjax_rec as fr
from fedjax_rec.reports.figures import BASELINE, legend_below, panels, series

COMPRESSIONS = {
    "none": {},
    "bits=4": {"upload.bits": 4},
    "rank=4": {"upload.rank": 4},
    "rank=4, bits=4": {"upload.rank": 4, "upload.bits": 4},
    "rank=1, bits=2": {"upload.rank": 1, "upload.bits": 2},
    "top=20": {"upload.top": 20},
    "top=20, rank=4, bits=4": {"upload.top": 20, "upload.rank": 4, "upload.bits": 4},
}
ROUNDS = 100, 20

if __name__ == "__main__":
    fr.use_all_cores()
    settings = {
        f"{name}: {size}": keys | data | {"rounds": rounds, "eval.select": "ndcg"}
        for (size, data), rounds in zip(TWO_SIZES.items(), ROUNDS, strict=True)
        for name, keys in COMPRESSIONS.items()
    }
    runs = fr.sweep("fedmf", settings=settings, out=sys.argv[1] if sys.argv[1:] else "runs/traffic", resume=True)
    popularity = runs.summary().set_index("name")["popularity_hr@10"]
    runs = runs.set_index("name")
    figure, axes = panels(2, "Accuracy against the size of an upload: fedmf, one seed")
    for axis, size in zip(axes, TWO_SIZES, strict=True):
        for number, (name, marker) in enumerate(zip(COMPRESSIONS, "osD^vPX", strict=True)):
            run = runs.loc[f"{name}: {size}"]
            style = series(number) | {"marker": marker, "linestyle": "none", "markersize": 5}
            axis.semilogx(run["bytes_upload_per_client"], run["hr@10"], label=name, **style)
        axis.axhline(popularity[f"none: {size}"], label="popularity", **BASELINE)
        axis.set(title=size, xlabel="bytes that a client uploads in a round", ylabel="test HR@10")
    legend_below(figure)
    figure.savefig(Path(__file__).parents[1] / "docs" / "compression.png")
    rows = [[name, f"{run['bytes_upload_per_client']:,}", f"{run['hr@10']:.3f}"] for name, run in runs.iterrows()]
    print_table(["Setting", "Bytes a round", "hr@10"], rows)
