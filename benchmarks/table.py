"""Every method on the same splits and candidates: the tables of docs/comparison.md.

    FEDJAX_REC_DATA=... python benchmarks/table.py [TABLE ...]

Each run is saved under runs/table as it ends, so the same command continues after an interruption.
"""

import sys
from pathlib import Path

from papers.page import TITLES

import fedjax_rec as fr
from fedjax_rec.reports.figures import BASELINE, PAGE, legend_below, panels


def plain(*methods):
    return {method: {"method": method} for method in methods}


EVERY_FIVE = {"eval.every": 5}  # so that the solving methods choose among no more rounds than the others
MAIN = {method: {"method": method} | EVERY_FIVE for method in ("fcf", "ials")} | plain("calibrated-sam")
MAIN |= {"calibrated-sam, catalogue": {"preset": "catalogue"}}
RECENT = {
    f"{method}, half-life 2": {"method": method, "client.half_life": 2} | EVERY_FIVE for method in ("fcf", "ease")
}
BASELINES = plain("scaffold", "fedrap", "gpfedrec")
# In sequences.py and features.py.
ELSEWHERE = ("sasrec", "hstu", "gru4rec", "fpmc", "lightgcn", "fedfm", "ifedrec", "content", "fedrec")
GRADIENT = plain(*(x for x in fr.methods.METHODS if x not in ("fcf", "ials", "gfcf", *BASELINES, *ELSEWHERE)))
GRADIENT["calibrated-sam, no noise"] = {"privacy.noise": 0}
SAMPLED = {"data": ["ml-100k"], "eval.select": ["ndcg"]}  # the sampled metric that these methods were tuned for
ALL_FOUR = ["full_ndcg@10", "full_hr@10", "ndcg@10", "hr@10"]
WITH_TIMES = ["ml-100k", "amazon-video", "ml-1m-order-only"]
# The settings, the grid, the number of seeds, and the metrics.
TABLES = {
    "catalogue": (
        MAIN | plain("fedmf", "ease", "popularity"),
        {"data": ["filmtrust", "lastfm-2k", *WITH_TIMES]},
        1,
        ["full_ndcg@10", "hr@10"],
    ),
    "filter": (plain("gfcf"), {"data": ["filmtrust", "lastfm-2k", *WITH_TIMES]}, 1, ["full_ndcg@10"]),
    "recency": (RECENT, {"data": WITH_TIMES}, 1, ["full_ndcg@10"]),
    "gradient": (GRADIENT, SAMPLED, 5, ALL_FOUR),
    "baselines": (BASELINES, SAMPLED, 1, ["full_ndcg@10", "hr@10"]),
}


def plot(summary):
    """The README's picture."""
    figure, [axis] = panels(1, "Test full NDCG@10, as a share of centralised EASE's")
    scores = summary.pivot(index="data.source", columns="name", values="full_ndcg@10")
    shown = ["popularity", "fedmf", "calibrated-sam", "calibrated-sam, catalogue", "fcf"]
    shares = scores[shown].div(scores["ease"], axis=0).rename(index=TITLES)
    colours = ["0.85", "#56B4E9", "#E69F00", "#009E73", "#0072B2"]
    shares.plot.bar(ax=axis, rot=0, width=0.8, xlabel="", legend=False, color=colours, edgecolor="black", linewidth=0.4)
    for bars, hatch in zip(axis.containers, ["", "///", "...", "xx", ""], strict=True):
        for bar in bars:
            bar.set_hatch(hatch)
    axis.axhline(1, label="EASE", **BASELINE)
    axis.grid(False, axis="x")
    figure.set_figwidth(PAGE)
    legend_below(figure)
    figure.savefig(Path(__file__).parents[1] / "docs" / "comparison.png")


if __name__ == "__main__":
    fr.use_all_cores()
    for name in sys.argv[1:] or TABLES:
        settings, grid, seeds, metrics = TABLES[name]
        runs = fr.sweep(settings=settings, grid=grid, seeds=seeds, out=f"runs/table/{name}", resume=True)
        if name == "catalogue":
            plot(runs.summary())
        print(fr.report(runs, metrics=metrics, digits=3).text())
