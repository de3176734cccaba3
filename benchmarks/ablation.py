"""SAM and the buffer in the default method: the tables of docs/ablations.md. It continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/ablation.py [FOLDER]
"""

import sys
from pathlib import Path

from measure import print_table
from papers.page import by_seed, cell

import fedjax_rec as fr

NO_SAM = {"sam.rho_shared": 0, "sam.rho_private": 0}
PARTS = {
    "neither": NO_SAM | {"buffer.rank": 0},
    "SAM": {"buffer.rank": 0},
    "buffer, `history` rows": NO_SAM,
    "buffer, `all` rows": NO_SAM | {"buffer.rows": "all"},
}
SHARPNESS = ["rise_shared", "eigenvalue_shared", "rise_private", "eigenvalue_private"]

if __name__ == "__main__":
    fr.use_all_cores()
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/ablation")
    keys = {"privacy.noise": 0, "probes": [fr.theory.Sharpness(every=100)]}
    accuracy = []
    sharpness = []
    for data in ("ml-100k", "filmtrust"):
        runs = fr.sweep(data=data, config=keys, settings=PARTS, seeds=5, out=folder / data, resume=True)
        for name in PARTS:
            accuracy.append([data, name])
            for metric in ("hr@10", "full_ndcg@10"):
                scores = by_seed(runs, "name", metric)
                change = scores.loc[name] - scores.loc["neither"]
                accuracy[-1] += [cell(scores.loc[name]), "" if name == "neither" else cell(change, "+.4f")]
        last = runs.histories().groupby(["name", "seed"])[SHARPNESS].last()
        ratios = last.loc["SAM"] / last.loc["neither"]
        sharpness.append([data, *(cell(ratios[name]) for name in SHARPNESS)])
    print_table(["Data", "Part", "Test HR@10", "Change", "Test full NDCG@10", "Change"], accuracy)
    header = ["Rise, shared", "Eigenvalue, shared", "Rise, private", "Eigenvalue, private"]
    print_table(["With SAM / without", *header], sharpness)
