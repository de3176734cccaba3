"""FedAPM's experiments, on silos: the tables and figures of docs/papers/fedapm.md."""

import jax.numpy as jnp
from on_silos import METRIC, NAMES, by_participation, partition, tuned_cases
from page import TITLES, Page, by_seed, cell, rounds_to_converge

OURS = NAMES["fedapm"]
RIVALS = ("fedmf", "fedprox", "fedalt")


def drift(view):
    """The distance from the server's new item embeddings to a silo's own, as a share of their length."""
    trained = (view.client.counts > 0)[:, None]
    gap = trained * (view.local["Q"] - view.server["Q"])
    return {"drift": jnp.linalg.norm(gap) / jnp.linalg.norm(trained * view.server["Q"])}


def late_drift(runs, key):
    """By the key's value and the seed: the mean drift in the second half of the rounds."""
    rounds = runs.histories()
    return rounds[rounds["round"] > rounds["round"].max() / 2].groupby([key, "seed"])["drift"].mean()


def accuracy(page, cases):
    gains = {
        case: {NAMES[rival]: tuned["fedapm"].scores - tuned[rival].scores for rival in RIVALS}
        for case, tuned in cases.items()
    }
    alike = {case: x for case, x in gains.items() if case[1] != "0.1"}
    rows = [[TITLES[name], alpha, *(cell(x, "+.4f") for x in own.values())] for (name, alpha), own in alike.items()]
    page.table("accuracy", ["Data", "α", *(f"Over {NAMES[rival]}" for rival in RIVALS)], rows)
    for rival in map(NAMES.get, RIVALS):
        unlike = {TITLES[name]: x[rival] for (name, alpha), x in gains.items() if alpha == "0.1"}
        page.claim(f"It is more accurate than {rival}", "NDCG@10 gained", unlike, "+.4f", above=0)


def drifts(page, data, tuned, unpenalised):
    settings = {NAMES[method]: x.keys for method, x in tuned.items()}
    runs = page.sweep("drift", data, {"eval.every": 1}, settings=settings, probes=[drift])
    means = late_drift(runs, "name")
    needed = rounds_to_converge(runs, METRIC)
    rows = [[name, cell(means[name]), cell(needed.loc[name], ".0f")] for name in settings]
    page.table("drift", ["Method", "Drift", "Rounds to converge"], rows)
    runs.plot_curves(names=page.titles("ml-100k")).savefig(page.picture("curves"))

    worse = {"ML-100K": means["FedAlt"] / means[NAMES["fedmf"]]}
    page.claim("Partial personalisation worsens the drift", "FedAlt's drift over FedAvg's", worse, ".2f", above=1)
    less = {"over FedAlt's": means[OURS] / means["FedAlt"]}
    less["over its own with almost no penalty"] = means[OURS] / unpenalised
    page.claim("ADMM corrects the drift", "FedAPM's drift on ML-100K", less, ".2f", below=1)
    saved = {NAMES[rival]: needed.loc[NAMES[rival]] - needed.loc[OURS] for rival in RIVALS}
    page.claim("It needs fewer rounds", "rounds saved on ML-100K", saved, "+.0f", above=0)


def penalty(page, data, keys):
    """Returns the drift at the smallest penalty."""
    values = page.either([1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.2], [1e-6, 0.2])
    runs = page.sweep("penalty", data, keys, grid={"admm.penalty": values}, probes=[drift])
    scores = by_seed(runs, "admm.penalty", METRIC)
    means = late_drift(runs, "admm.penalty")
    rows = [[f"{value:g}", cell(scores.loc[value]), cell(means[value])] for value in values]
    page.table("penalty", ["Penalty R", "Test NDCG@10", "Drift"], rows)
    return means[min(values)]


def participation(page, data, tuned):
    runs = by_participation(page, data, tuned)
    scores = by_seed(runs, ["participation", "name"], METRIC)
    names = [NAMES[method] for method in tuned]
    rows = [[f"{x:.0%}", *(cell(scores.loc[x, name]) for name in names)] for x in runs["participation"].unique()]
    page.table("participation", ["Silos in a round", *names], rows)
    gains = {f"over {name}": scores.loc[0.3, OURS] - scores.loc[0.3, name] for name in names if name != OURS}
    page.claim("It leads with 30% of the clients in a round", "NDCG@10 gained on ML-100K", gains, "+.4f", above=0)


if __name__ == "__main__":
    page = Page(__file__, __doc__)
    cases = tuned_cases(page, [*RIVALS, "fedapm"])
    accuracy(page, cases)
    unlike = partition(page, "ml-100k", "0.1")
    tuned = cases["ml-100k", "0.1"]
    unpenalised = penalty(page, unlike, tuned["fedapm"].keys)
    drifts(page, unlike, tuned, unpenalised)
    participation(page, unlike, tuned)
    page.write()
