"""Every method on the same splits and candidates: the tables of docs/comparison.md.

    FEDJAX_REC_DATA=... python benchmarks/table.py [TABLE ...]

Each run is saved under runs/table as it ends, so the same command continues after an interruption.
"""

import sys

import fedjax_rec as fr


def plain(*methods):
    return {method: {"method": method} for method in methods}


MAIN = plain("fcf", "ease", "popularity") | {"calibrated-sam, catalogue": {"preset": "catalogue"}}
RECENT = {f"{m}, half-life {h}": {"method": m, "client.half_life": h} for m in ("fcf", "ease") for h in (2,)}
PAPERS = {method: {"method": method, "preset": "paper"} for method in ("pfedclr", "pfedrec", "fedmf")}
# The settings, the grid and the number of seeds.
TABLES = {
    "catalogue": (
        MAIN | plain("ials", "calibrated-sam"),
        {"data": ["ml-100k", "filmtrust", "lastfm-2k", "amazon-video", "ml-1m-order-only"]},
        1,
    ),
    "recency": (RECENT, {"data": ["ml-100k", "amazon-video", "ml-1m-order-only"]}, 1),
    "every": (
        plain(*fr.methods.METHODS) | {"calibrated-sam, no noise": {"privacy.noise": 0}},
        {"data": ["ml-100k"]},
        5,
    ),
    "others": (
        plain("calibrated-sam", "pfedclr", "fedmf", "popularity", "ease", "central-mf"),
        {"data": ["filmtrust", "lastfm-2k", "amazon-video", "ml-1m-order-only"]},
        3,
    ),
    "papers": (PAPERS, {"data": ["ml-100k"], "protocol": ["published", "strict"]}, 3),
}

if __name__ == "__main__":
    fr.use_all_cores()
    for name in sys.argv[1:] or TABLES:
        settings, grid, seeds = TABLES[name]
        runs = fr.sweep(settings=settings, grid=grid, seeds=seeds, out=f"runs/table/{name}", resume=True)
        print(fr.report(runs, metrics="full_ndcg@10" if name in ("catalogue", "recency") else None, digits=3).text())
