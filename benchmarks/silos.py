"""The accuracy figures of docs/silos.md. Each run is saved in FOLDER, so it continues after an interruption.

FEDJAX_REC_DATA=... python benchmarks/silos.py [FOLDER]
"""

import sys
from pathlib import Path

from measure import print_machine, print_table
from papers.on_silos import ALPHAS, DATA, NAMES, tune
from papers.page import TITLES

import fedjax_rec as fr
from fedjax_rec.reports.figures import BASELINE, legend_below, panels, series
from fedjax_rec.reports.statistics import mean_and_margin, with_margin


def scores(folder, name, alpha, methods):
    """Each method's test scores at one α, or in central training."""
    silos = {"data.silos": 1} if alpha == "central" else {"data.silos": 20, "data.silo_alpha": float(alpha)}
    data = fr.load(name, silos)
    return {method: tune(folder / name / alpha, data, DATA[name], method, seeds=3).scores for method in methods}


def report(folder):
    figure, axes = panels(2, "Accuracy against how unlike 20 silos are, as means over three seeds")
    for axis, name in zip(axes, DATA, strict=True):
        found = [scores(folder, name, alpha, NAMES) for alpha in ALPHAS]
        central = scores(folder, name, "central", ["fedmf"])["fedmf"]
        rows = [[row, *(with_margin(*mean_and_margin(x[method])) for x in found)] for method, row in NAMES.items()]
        rows.append(["central", with_margin(*mean_and_margin(central)), "the same", "the same"])
        print_table([TITLES[name], *(f"α = {alpha}" for alpha in ALPHAS)], rows)
        for number, (method, row) in enumerate(NAMES.items()):
            axis.plot(ALPHAS, [x[method].mean() for x in found], label=row, **series(number))
        axis.axhline(central.mean(), label="central", **BASELINE)
        axis.set(title=TITLES[name], xlabel="α (lower is less alike)", ylabel="test full NDCG@10")
    legend_below(figure)
    figure.savefig(Path(__file__).parents[1] / "docs" / "silos.png")


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    report(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/papers/silos"))
