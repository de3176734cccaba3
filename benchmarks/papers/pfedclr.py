"""PFedCLR's experiments: the tables and figures of docs/papers/pfedclr.md."""

import shutil
from functools import partial

import pandas as pd
from page import TITLES, Page, by_seed, cell, lead, rounds_to_converge

import fedjax_rec as fr

METRIC = "hr@10"
SAMPLED = {"eval.select": "ndcg"}
LEAKY, STRICT = "as published", "strict"
REGIMES = {
    LEAKY: {"preset": "paper", "protocol": "published"},
    STRICT: {"preset": "tuned", "protocol": "strict"},
}
UNLEAKED = {"the paper's settings, strict": {"preset": "paper", "protocol": "strict"}}
SHORT = {LEAKY: 30, STRICT: 60}  # the rounds of the experiments that vary one setting


def short_regimes(page):
    return {name: keys | page.rounds(SHORT[name]) for name, keys in REGIMES.items()}


def accuracy(page):
    regimes = REGIMES | page.either(UNLEAKED, {})
    settings = {
        f"{method}, {regime}": {"method": method} | keys | page.rounds(100)
        for method in ("pfedclr", "pfedrec")
        for regime, keys in regimes.items()
    }
    settings["ease, centralised"] = {"method": "ease"}
    settings["popularity"] = {"method": "popularity"}
    sweeps = {
        TITLES[name]: page.sweep(f"accuracy-{name}", page.load(name), SAMPLED, settings=settings)
        for name in page.either(["ml-100k", "filmtrust", "lastfm-2k"], ["ml-100k"])
    }
    hits = {data: by_seed(runs, "name", METRIC) for data, runs in sweeps.items()}
    rows = [[name, *(cell(x.loc[name]) for x in hits.values())] for name in settings]
    page.table("accuracy", ["Test HR@10", *hits], rows)

    def over(rival):
        return {
            f"{data}, {regime}": x.loc[f"pfedclr, {regime}"] / x.loc[rival.format(regime)]
            for regime in REGIMES
            for data, x in hits.items()
        }

    ahead = over("pfedrec, {}")
    page.claim("HR@10 is above the best baseline's, by up to 39.8%", "ratio to PFedRec", ahead, ".2f", above=1)
    level = over("ease, centralised")
    page.claim("It is level with central models", "ratio to EASE; level is above 0.95", level, ".2f", above=0.95)
    convergence(page, sweeps["ML-100K"])


def convergence(page, runs):
    saved = {}
    for regime in REGIMES:
        needed = rounds_to_converge(runs[runs["name"].isin([f"pfedclr, {regime}", f"pfedrec, {regime}"])], METRIC)
        saved[regime] = needed.loc[f"pfedrec, {regime}"] - needed.loc[f"pfedclr, {regime}"]
    page.claim("It converges sooner", "rounds saved against PFedRec", saved, "+.0f", above=0)
    federated = runs[runs["name"].str.startswith("pfed")]
    federated.plot_curves(metric=METRIC, names=page.titles("ml-100k")).savefig(page.picture("curves"))


def vary(page, data, key, values):
    """A sweep over one key in both regimes, and the rows of its table."""
    runs = page.sweep(key, data, SAMPLED | {"method": "pfedclr"}, settings=short_regimes(page), grid={key: values})
    hits = by_seed(runs, ["name", key], METRIC)
    return runs, [[f"{value:g}", *(cell(hits.loc[regime, value]) for regime in REGIMES)] for value in values]


def leads(runs, key, value):
    return {regime: lead(runs[runs["name"] == regime], key, value, METRIC) for regime in REGIMES}


def ranks(page, data):
    runs, rows = vary(page, data, "buffer.rank", page.either([0, 1, 2, 4, 8, 12], [0, 2]))
    kept = by_seed(runs[runs["name"] == LEAKY], "buffer.rank", "bytes_private_per_client")
    rows = [[*row, f"{size / 1000:.0f}"] for row, size in zip(rows, kept[0], strict=True)]
    page.table("ranks", ["Rank", *(f"HR@10, {regime}" for regime in REGIMES), "kB on a client"], rows)
    runs.plot_lines("buffer.rank", METRIC).savefig(page.picture("ranks"))
    page.claim("Rank 2 is the best", "HR@10 over the best other rank", leads(runs, "buffer.rank", 2), above=0)
    more = {"ML-100K": 100 * (kept.loc[2] / kept.loc[0] - 1)}
    page.claim("Rank 2 takes about 10% more space", "% more bytes than no buffer", more, ".1f", above=5, below=15)


def rates(page, data):
    runs, rows = vary(page, data, "buffer.lr", page.either([0.0001, 0.001, 0.01, 0.1], [0.001, 0.01]))
    page.table("rates", ["The buffer's learning rate", *(f"HR@10, {regime}" for regime in REGIMES)], rows)
    cases = leads(runs, "buffer.lr", 0.01)
    page.claim("The buffer's best learning rate is 0.01", "HR@10 over the best other rate", cases, above=0)


def measure_skew(data, keys, seed):
    report = fr.skew(data=data, config=SAMPLED | keys, seed=seed)
    found = {name: report.contraction[name] for name in ("gamma_median", "gamma_max", "above_1", "rate")}
    rounds = report.table.mean()
    found |= {"history_above_1": rounds["gamma_history_above_1"], "skew": rounds["skew_mean"]}
    if len(report.buffer):
        found |= {"left": rounds["skew_left"] / rounds["skew_mean"], "reduced": report.buffer["reduced"].mean()}
        found["buffered"] = rounds["skew_buffered"] / rounds["skew_mean"]
    clients = report.clients.groupby("user")[["history", "skew"]].mean()
    fifths = clients.groupby(pd.qcut(clients["history"].rank(method="first"), 5, labels=False))["skew"].mean()
    return pd.DataFrame([found | {"long_over_short": fifths.iloc[-1] / fifths.iloc[0]}])


def theory(page):
    regimes = short_regimes(page)
    settings = {f"pfedclr, {regime}": keys | {"method": "pfedclr"} for regime, keys in regimes.items()}
    settings[f"fedmf, {LEAKY}"] = regimes[LEAKY] | {"method": "fedmf"}
    cases = {
        f"{TITLES[name]}, {label}": page.kept(f"skew-{name}-{i}", partial(measure_skew, page.load(name), keys))
        for name in page.either(["ml-100k", "filmtrust"], ["ml-100k"])
        for i, (label, keys) in enumerate(settings.items())
    }
    forms = {"gamma_median": ".3f", "above_1": ".1%", "history_above_1": ".1%", "rate": ".3f"}
    rows = [[case, *(cell(x[name], form) for name, form in forms.items())] for case, x in cases.items()]
    page.table("gamma", ["Run", "Median γ", "Above 1", "Above 1 on history rows", "γ of the mean gap"], rows)
    buffered = {case.replace(" pfedclr,", ""): x for case, x in cases.items() if "left" in x}
    forms = {"skew": ".4f", "long_over_short": ".2f", "reduced": ".0%", "buffered": ".2f"}
    rows = [[case, *(cell(x[name], form) for name, form in forms.items())] for case, x in buffered.items()]
    header = ["Run", "Mean skew", "Longest histories over shortest", "Clients whose skew the buffer reduces"]
    page.table("skew", [*header, "`skew_buffered` over skew"], rows)
    largest = {case: x["gamma_max"] for case, x in buffered.items()}
    page.claim("Every gap shrinks, by γ < 1", "the largest γ of a run", largest, ".2f", below=1)
    left = {case: x["left"] for case, x in buffered.items()}
    page.claim("The buffer offsets the skew", "skew with the buffer, over skew without", left, ".3f", below=1)


def pictures(page, data):
    keys = SAMPLED | short_regimes(page)[STRICT]
    report = fr.skew("pfedclr", data, keys, out=page.runs / "pictures", resume=True)
    report.plot_clients().savefig(page.picture("clients"))
    report.result.plot_embeddings().savefig(page.picture("embeddings"))


def schedules(page, data):
    late = page.either(10, 2)
    variants = {
        "alone, with no buffer": {"aggregation.start": "never", "buffer.rank": 0},
        "no buffer": {"calibration.start": "never"},
        "PFedCLR": {"calibration.start": 1},
        "late buffer": {"calibration.start": late},
        "late aggregation, with no buffer": {"aggregation.start": late, "buffer.rank": 0},
    }
    alone = next(iter(variants))

    def measure(regime, keys, seed):
        runs = fr.counterfactuals("pfedclr", data, SAMPLED | keys, variants=variants, seed=seed)
        if seed == 0:
            runs.plot_paths().savefig(page.runs / f"paths-{regime}.png")
        return runs.by_seed().assign(distance=[runs.distance(name, alone).mean() for name in variants])

    tables = {
        regime: page.kept(f"schedules-{regime}", partial(measure, regime, keys))
        for regime, keys in short_regimes(page).items()
    }
    shutil.copy(page.runs / f"paths-{LEAKY}.png", page.picture("paths"))
    hits = {regime: by_seed(x, "variant", METRIC) for regime, x in tables.items()}
    distances = {regime: by_seed(x, "variant", "distance") for regime, x in tables.items()}
    rows = [[name, *(cell(x.loc[name]) for x in (*hits.values(), *distances.values()))] for name in variants]
    page.table("schedules", ["Variant", *(f"{x}, {regime}" for x in ("HR@10", "Distance") for regime in REGIMES)], rows)

    def gain(values, a, b):
        return {regime: x.loc[a] - x.loc[b] for regime, x in values.items()}

    nearer = gain(distances, "PFedCLR", "no buffer")
    page.claim("The buffer undoes aggregation's pull on p", "change in p's distance", nearer, below=0)
    overtakes = gain(hits, alone, "no buffer")
    page.claim("Training alone can overtake aggregation", "HR@10 gained by training alone", overtakes, above=0)
    early = gain(hits, "PFedCLR", "late buffer")
    page.claim("The buffer must start in the first round", "HR@10 over a late start", early, above=0)


def noise(page, data):
    scales = page.either([0, 0.5, 1], [0, 0.5])
    audits = {}
    for regime, keys in REGIMES.items():
        config = SAMPLED | keys | page.rounds(100)
        options = {"grid": {"privacy.noise": scales}, "seeds": page.seeds, "out": page.runs / "noise" / regime}
        audits[regime] = fr.privacy.audit("pfedclr", data, config, resume=True, **options).table
    hits = {regime: by_seed(x, "privacy.noise", METRIC) for regime, x in audits.items()}
    aucs = {regime: by_seed(x, "privacy.noise", "auc") for regime, x in audits.items()}
    rows = [[scale, *(cell(x.loc[scale]) for x in (*hits.values(), *aucs.values()))] for scale in scales]
    header = [f"{name}, {regime}" for name in ("HR@10", "The attack's AUC") for regime in REGIMES]
    page.table("noise", ["Laplace scale", *header], rows)
    found = {regime: 100 * by_seed(x, "privacy.noise", "tpr").loc[0] for regime, x in audits.items()}
    measure = "% of a history that one upload gives away, at 1% false positives"
    page.claim("Uploads do not show preferences", measure, found, ".0f", below=5)
    lost = {regime: 100 * (1 - x.loc[0.5] / x.loc[0]) for regime, x in hits.items()}
    page.claim("Laplace noise of 0.5 costs under 5%", "% of HR@10 lost", lost, ".1f", below=5)


if __name__ == "__main__":
    page = Page(__file__, __doc__)
    accuracy(page)
    theory(page)
    movies = page.load("ml-100k")
    for experiment in (schedules, ranks, rates, noise, pictures):
        experiment(page, movies)
    page.write()
