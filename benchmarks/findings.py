"""The tables and figures of docs/findings.md.

    FEDJAX_REC_DATA=... python benchmarks/findings.py [QUESTION ...] [--figures DIR]

Each run's numbers are kept in runs/findings, so a second call runs only what is missing.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.reports.figures import legend_below, log_axis, panels
from fedjax_rec.reports.statistics import mean_and_margin, with_margin

KEPT = Path("runs/findings")
DATA, SEEDS = ("ml-100k", "filmtrust"), range(5)
CONTRACTION = {("fedmf", "paper"): 20, ("pfedclr", "paper"): 20, ("pfedclr", "tuned"): 60}  # and their rounds
CALIBRATION = {
    "alone": {"aggregation.start": "never", "buffer.rank": 0},
    "no buffer": {"calibration.start": "never"},
    "from round 1": {"calibration.start": 1},
    "from round 20": {"calibration.start": 20},
    "from round 1, 10× rate": {"calibration.start": 1, "buffer.lr": 0.1},
}
SAMPLED = {"eval.select": "ndcg"}  # the metric that `pfedclr` was tuned for
LATENESS = (1, 10, "never")
NO_SAM = {"sam.rho_shared": 0, "sam.rho_private": 0}
ACCURACY = {
    "neither": NO_SAM | {"buffer.rank": 0},
    "SAM": {"buffer.rank": 0},
    "buffer, `history` rows": NO_SAM,
    "buffer, `all` rows": NO_SAM | {"buffer.rows": "all"},
}


def over_seeds(name, measure, seeds=SEEDS):
    """The tables `measure(seed)` as one, with a `seed` column."""
    tables = []
    for seed in seeds:
        path = KEPT / f"{name}-{seed}.csv"
        if not path.exists():
            measure(seed).to_csv(path, index=False)
        tables.append(pd.read_csv(path).assign(seed=seed))
    return pd.concat(tables)


def cell(values, form=".3f"):
    return with_margin(*mean_and_margin(values), form)


def band(axis, table, column, **style):
    rounds = table.dropna(subset=column).groupby("round")[column]
    mean, margin = np.transpose([mean_and_margin(values) for _, values in rounds])
    [line] = axis.plot(list(rounds.groups), mean, **style)
    axis.fill_between(list(rounds.groups), mean - margin, mean + margin, color=line.get_color(), alpha=0.2, lw=0)
    axis.set(xlabel="round")


def measure_contraction(method, data, preset, rounds, seed):
    report = fr.skew(method, data, preset=preset, rounds=rounds, seed=seed)
    return report.table.assign(rate=report.contraction["rate"], held=report.contraction["held"])


def measure_clients(method, data, preset, rounds, seed):
    """A row for each user."""
    rows = fr.skew(method, data, preset=preset, rounds=rounds, seed=seed).clients
    rows = rows.assign(grew=(rows["gamma"] > 1).where(rows["gamma"].notna()).astype(float))
    return rows.groupby("user", as_index=False)[["history", "grew", "skew", "skew_relative"]].mean()


def clients(figures):
    rows = []
    figure, (grew, skew) = panels(2, "ML-100K: a point for each client, as a mean over rounds and seeds")
    for (method, preset), rounds in CONTRACTION.items():
        measure = partial(measure_clients, method, "ml-100k", preset, rounds)
        table = over_seeds(f"clients-{method}-{preset}", measure, range(3))
        fifth = pd.qcut(table["history"], 5, labels=False)
        ends = [table[fifth == i].groupby("seed").mean(numeric_only=True) for i in (0, 4)]
        label = f"`{method}` `{preset}`"
        rows.append([label, f"{(table['grew'] > 0).mean():.1%}", *(cell(100 * end["grew"], ".1f") for end in ends)])
        rows[-1] += [cell(ends[0][name] / ends[1][name], ".2f") for name in ("skew", "skew_relative")]
        users = table.groupby("user").mean()
        style = {"markersize": 3, "alpha": 0.5, "markeredgewidth": 0, "label": label.replace("`", "")}
        grew.semilogx(users["history"], users["grew"], "o", **style)
        skew.loglog(users["history"], users["skew"], "o", **style)
    grew.set(xlabel="items in the history", ylabel="share of rounds with γ > 1", ylim=(0, 1))
    skew.set(xlabel="items in the history", ylabel="skew")
    for axis in (grew.xaxis, skew.xaxis, skew.yaxis):
        log_axis(axis)
    legend_below(figure)
    figure.savefig(figures / "clients.png")
    header = ["Method", "Clients with a γ > 1", "% of rounds, shortest fifth", "Longest fifth"]
    print_table([*header, "Skew, shortest / longest", "Relative skew, likewise"], rows)


def contraction(figures):
    gammas, skews = [], []
    figure, axes = panels(2, "Share of clients whose gap grew (γ > 1), with 95% intervals over seeds")
    for data, axis in zip(DATA, axes, strict=True):
        for (method, preset), rounds in CONTRACTION.items():
            table = over_seeds(
                f"gamma-{data}-{method}-{preset}", partial(measure_contraction, method, data, preset, rounds)
            )
            runs, label = table.groupby("seed"), [data, f"`{method}` `{preset}`"]
            mean = runs.mean()
            gammas.append([*label, cell(runs["gamma_median"].median()), cell(runs["gamma_max"].max(), ".2f")])
            gammas[-1] += [cell(100 * mean[f"gamma{rows}_above_1"], ".1f") for rows in ("", "_history", "_untrained")]
            gammas[-1] += [cell(mean["rate"]), f"{runs['held'].all().sum()} of {len(SEEDS)}"]
            if "skew_left" in table:
                skews.append([*label, cell(mean["skew_mean"], ".4f")])
                skews[-1] += [cell(mean[name] / mean["skew_mean"]) for name in ("skew_left", "skew_buffered")]
            band(axis, table, "gamma_above_1", label=f"{method}, {preset}")
        axis.set(title=data, ylim=(0, 1.02))
    legend_below(figure)
    figure.savefig(figures / "gamma.png")
    header = ["Median γ", "Largest γ", "% above 1", "% on history rows", "% on untrained rows", "Fitted rate", "Held"]
    print_table(["Data", "Method", *header], gammas)
    print_table(["Data", "Method", "Skew", "`skew_left` / skew", "`skew_buffered` / skew"], skews)


def measure_calibration(data, seed):
    runs = fr.counterfactuals("pfedclr", data, SAMPLED, variants=CALIBRATION, rounds=60, seed=seed)
    return pd.concat(
        runs.distance(name, "alone").rename("distance").reset_index().assign(variant=name, hr=result.test["hr@10"])
        for name, result in runs.results.items()
    )


def calibration(figures):
    rows = []
    figure, axes = panels(2, "Distance of p from its path without aggregation, less that with no buffer")
    for data, axis in zip(DATA, axes, strict=True):
        table = over_seeds(f"calibration-{data}", partial(measure_calibration, data)).set_index(
            ["variant", "seed", "round"]
        )
        for name in CALIBRATION:
            own, change = table.loc[name], table.loc[name] - table.loc["no buffer"]
            cells = [
                cell(x[column].groupby("seed").mean(), form)
                for column in ("distance", "hr")
                for x, form in ((own, ".3f"), (change, "+.4f"))
            ]
            rows.append([data, name, *cells])
            if name.startswith("from"):
                band(axis, change.reset_index(), "distance", label=f"buffer {name}")
        axis.axhline(0, color="grey", linestyle="--")
        axis.set(title=data)
    legend_below(figure)
    figure.savefig(figures / "calibration.png")
    print_table(["Data", "Variant", "Distance", "Less no buffer's", "Test HR@10", "Less no buffer's"], rows)


def measure_lateness(data, preset, seed):
    variants = {str(start): {"aggregation.start": start} for start in LATENESS}
    runs = fr.counterfactuals("pfedclr", data, SAMPLED, variants=variants, preset=preset, rounds=20, seed=seed)
    return pd.DataFrame(
        {"start": name, "distance": runs.distance(name, "never").iloc[-1], "loss": result.history["loss"].max()}
        | result.test
        for name, result in runs.results.items()
    )


def lateness(figures):
    data, rows = fr.load("ml-100k"), []
    for preset in ("paper", "tuned"):
        table = over_seeds(f"lateness-{preset}", partial(measure_lateness, data, preset), range(3))
        for start, runs in table.astype({"start": str}).groupby("start", sort=False):
            rows.append([f"`{preset}`", start, *(cell(runs[name]) for name in ("distance", "loss", "hr@10"))])
    print_table(["Preset", "Aggregation starts", "Distance", "Largest loss", "Test HR@10"], rows)


def measure_accuracy(data, keys, seed):
    probes = [fr.theory.Sharpness(every=100)] if keys.get("buffer.rank") == 0 else []
    result = fr.run("calibrated-sam", data, keys | {"privacy.noise": 0}, seed=seed, probes=probes)
    return result.history.tail(1).assign(**result.test)


def accuracy(figures):
    rows, sharpness = [], []
    figure, axes = panels(2, "Change in test NDCG@10 on the whole catalogue from adding one part, with 95% intervals")
    for data, axis in zip(DATA, axes, strict=True):
        tables = {
            name: over_seeds(f"accuracy-{data}-{i}", partial(measure_accuracy, data, keys)).set_index("seed")
            for i, (name, keys) in enumerate(ACCURACY.items())
        }
        for name, table in tables.items():
            change = table - tables["neither"]
            rows.append([data, name])
            for metric in ("hr@10", "full_ndcg@10"):
                rows[-1] += [cell(table[metric]), "" if name == "neither" else cell(change[metric], "+.4f")]
            if name != "neither":
                axis.errorbar(
                    name.replace("`", "").replace(", ", ",\n"),
                    *mean_and_margin(change["full_ndcg@10"]),
                    fmt="o",
                    capsize=4,
                )
        axis.axhline(0, color="grey", linestyle="--")
        axis.set(title=data, xlim=(-0.5, 2.5))
        names = ["rise_shared", "eigenvalue_shared", "rise_private", "eigenvalue_private"]
        sharpness.append([data, *(cell(tables["SAM"][name] / tables["neither"][name]) for name in names)])
    figure.savefig(figures / "parts.png")
    print_table(["Data", "Part", "Test HR@10", "Change", "Test full NDCG@10", "Change"], rows)
    print_table(
        ["With SAM / without", "Rise, shared", "Eigenvalue, shared", "Rise, private", "Eigenvalue, private"], sharpness
    )


def main():
    questions = {question.__name__: question for question in (contraction, clients, calibration, lateness, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", metavar="|".join(questions))
    parser.add_argument("--figures", type=Path, default=KEPT)
    arguments = parser.parse_args()
    fr.use_all_cores()
    KEPT.mkdir(parents=True, exist_ok=True)
    print_machine()
    for name in arguments.questions or questions:
        questions[name](arguments.figures)


if __name__ == "__main__":
    main()
