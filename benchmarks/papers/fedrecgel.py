"""FedRecGEL's experiments: the tables and figures of docs/papers/fedrecgel.md."""

import pandas as pd
from page import TITLES, Page, by_seed, cell

import fedjax_rec as fr

METRIC = "ndcg@10"
DATA = ("filmtrust", "lastfm-2k", "amazon-video")
COMMON = {"method": "fedrecgel", "eval.select": "ndcg", "eval.k": "10,5,20"}
# Every validation ranks the whole catalogue, which is slow with the paper's wide network and many items.
LARGE = ("lastfm-2k", "amazon-video")
PRESETS = {"paper": {"preset": "paper", "eval.users": 1000}, "tuned": {"preset": "tuned"}}
ROUNDS = {"paper": 100, "tuned": 60}
BOTH, NEITHER = "both SAMs", "no SAM"
SWITCHES = {
    BOTH: {},
    NEITHER: {"sam.rho_shared": 0, "sam.rho_private": 0},
    "shared SAM only": {"sam.rho_private": 0},
    "private SAM only": {"sam.rho_shared": 0},
}
RADII = [0.01, 0.2, 1]


def keys_of(page, preset):
    return COMMON | PRESETS[preset] | page.rounds(ROUNDS[preset])


def ablate(page, name, preset):
    keys = keys_of(page, preset)
    if preset == "paper" and name in LARGE:
        keys["eval.every"] = keys["rounds"]
    settings = SWITCHES if preset == "tuned" else {x: SWITCHES[x] for x in (BOTH, NEITHER)}
    probes = [fr.theory.Sharpness(every=keys["rounds"], steps=10)]
    return page.sweep(f"{preset}-{name}", page.load(name), keys, settings=settings, probes=probes)


def accuracy(page, sweeps):
    metrics = {f"{x}@{k}": f"{x.upper()}@{k}" for x in ("hr", "ndcg") for k in (5, 10, 20)}
    rows = []
    for case, runs in sweeps.items():
        for name, own in runs.groupby("name", sort=False):
            rows.append([case, name, *(cell(own[metric]) for metric in metrics)])
        floors = runs.summary().iloc[0]
        rows.append([case, "popularity", *(f"{floors[f'popularity_{metric}']:.3f}" for metric in metrics)])
    page.table("accuracy", ["Data and preset", "Variant", *metrics.values()], rows)
    scores = {case: by_seed(runs, "name", METRIC) for case, runs in sweeps.items()}
    gains = {case: x.loc[BOTH] - x.loc[NEITHER] for case, x in scores.items()}
    page.claim("SAM makes the embeddings generalise better", "test NDCG@10 gained", gains, "+.4f", above=0)
    for side, other in (("shared", "private"), ("private", "shared")):
        without = f"{other} SAM only"
        gains = {case: x.loc[BOTH] - x.loc[without] for case, x in scores.items() if without in x.index}
        page.claim(f"The {side} SAM contributes", "test NDCG@10 lost without it", gains, "+.4f", above=0)


def steadiness(page, sweeps):
    changes = {}
    for case, runs in sweeps.items():
        curves = runs.histories().dropna(subset=f"val_{METRIC}")
        if curves["round"].nunique() == 1:
            continue
        late = curves[curves["round"] >= curves["round"].max() / 2]
        jumps = late.groupby(["name", "seed"])[f"val_{METRIC}"].agg(lambda x: x.diff().abs().mean())
        changes[case] = jumps[BOTH] - jumps[NEITHER]
    page.claim("SAM makes training steadier", "change in the validation curve's jumps", changes, "+.4f", below=0)
    tuned = pd.concat(runs[runs["name"].isin([BOTH, NEITHER])] for case, runs in sweeps.items() if "tuned" in case)
    tuned.plot_curves(names=page.titles(*DATA)).savefig(page.picture("curves"))


def sharpness(page, sweeps):
    columns = ["eigenvalue_shared", "rise_shared", "eigenvalue_private", "rise_private"]
    ratios = {}
    for case, runs in sweeps.items():
        last = runs.histories().groupby(["name", "seed"])[columns].last()
        ratios[case] = last.loc[BOTH] / last.loc[NEITHER]
    rows = [[case, *(cell(x[column], ".2f") for column in columns[1:])] for case, x in ratios.items()]
    page.table("sharpness", ["With SAM, over without", "Rise, shared", "Eigenvalue, private", "Rise, private"], rows)
    flatter = {case: x["eigenvalue_shared"] for case, x in ratios.items()}
    measure = "their top eigenvalue with SAM, over that without"
    page.claim("SAM finds flatter shared parameters", measure, flatter, ".2f", below=1)


def radii(page, names):
    settings = {
        f"{side} radius {radius}": SWITCHES[NEITHER] | {f"sam.rho_{side}": radius}
        for side in ("shared", "private")
        for radius in page.either(RADII, RADII[:1])
    }
    sweeps = {
        TITLES[name]: page.sweep(f"radii-{name}", page.load(name), keys_of(page, "tuned"), settings=settings)
        for name in names
    }
    scores = [by_seed(runs, "name", METRIC) for runs in sweeps.values()]
    page.table("radii", ["Test NDCG@10", *sweeps], [[name, *(cell(x.loc[name]) for x in scores)] for name in settings])


if __name__ == "__main__":
    page = Page(__file__, __doc__)
    names = page.either(DATA, DATA[:1])
    sweeps = {f"{TITLES[name]}, `{preset}`": ablate(page, name, preset) for preset in PRESETS for name in names}
    for experiment in (accuracy, steadiness, sharpness):
        experiment(page, sweeps)
    radii(page, names)
    page.write()
