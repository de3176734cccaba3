"""The figures of docs/newer-data.md:  FEDJAX_REC_DATA=... python benchmarks/over_time.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr

METRIC = "full_ndcg@10"
ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/over-time")
    rows = []
    for name in ("ml-100k", "amazon-video"):
        table = fr.over_time("fedmf", name, out=folder / name, resume=True)
        table.plot_blocks().savefig(ROOT / "docs" / "over-time.png")
        later = table[table["block"] > 1]
        ways = dict(list(later.groupby("way", sort=False)))
        afresh = ways["afresh"]
        scores = [*(x[METRIC] for x in ways.values()), afresh[f"popularity_{METRIC}"]]
        means = [f"{np.average(x, weights=afresh['users']):.3f}" for x in scores]
        seconds = [f"{ways[way]['seconds'].mean():.2f} s" for way in ("afresh", "going on")]
        shares = [f"{afresh[x].mean():.0%}" for x in ("new_users", "new_items")]
        rows.append([name, f"{afresh['users'].sum():,}", *shares, *means, *seconds])
        print(table.as_text()[0])
    header = ["Tested users", "By new users", "With new items", "Afresh", "Going on", "Never", "Popularity"]
    print_table(["Data", *header, "Training afresh", "Going on"], rows)
