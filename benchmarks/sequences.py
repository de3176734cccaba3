"""The tables of the methods that score from the history.

    FEDJAX_REC_DATA=... python benchmarks/sequences.py [accuracy] [costs]

Each run is saved under runs/sequences as it ends, so the same command continues after an interruption.
"""

import sys

from measure import print_machine

import fedjax_rec as fr

DATA = ("amazon-sports", "ml-1m-order-only")
METRICS = ["full_hr@10", "full_ndcg@10"]
ACCURACY = {
    **{name: (name, {method: {"method": method} for method in ("hstu", "sasrec", "gru4rec", "fpmc")}) for name in DATA},
    **{f"fcf-{name}": (name, {"fcf": {"method": "fcf", "eval.every": 5, "client.half_life": 2}}) for name in DATA},
}


def rounds(count, cohort=128):
    return {"rounds": count, "server.anneal": count, "eval.every": count // 2, "participation": cohort / 6040}


# A smaller `sasrec` on ML-1M. Each has its keys, and a grid of which validation chooses one point.
SMALLER = {"method": "sasrec", "model.blocks": 1}
# Under noise a preset does not read the histories, so these give it the values that it takes on ML-1M.
DENSE = {"model.dropout": 0.1, "sequence.window": 50, "server.weight_decay": 0.1}
CLIPPED = DENSE | rounds(120, 1024) | {"privacy.mechanism": "central-gaussian", "privacy.clip": 0.5}
NARROW = CLIPPED | rounds(40, 6040) | {"model.dim": 16, "sequence.negatives": 64, "server.lr": 0.05}
COSTS = {
    "1,000 rounds of 128 clients": (rounds(1000), {}),
    "200 rounds of 640": (rounds(200, 640), {"server.lr": [0.006, 0.015]}),
    "200 rounds of 128": (rounds(200), {"server.lr": [0.006, 0.015]}),
    "200 rounds of 128, 3 local steps": (
        rounds(200) | {"client.epochs": 3, "server.lr": 0.015},
        {"client.lr": [0.003, 0.03]},
    ),
    "200 rounds of 128, SAM": (rounds(200) | {"server.lr": 0.015}, {"sam.rho_shared": [0.01, 0.05]}),
    "120 rounds of 1,024, clipped": (CLIPPED | {"server.lr": 0.015}, {}),
    "the same, with ε = 8": (CLIPPED | {"privacy.epsilon_total": 8}, {"server.lr": [0.006, 0.015]}),
    "40 rounds of all, d = 16, clipped": (NARROW, {}),
    "that, with ε = 8": (NARROW | {"privacy.epsilon_total": 8}, {}),
}


def accuracy_of(name):
    data, settings = ACCURACY[name]
    keys = {"eval.context": "validation"}
    return fr.sweep(data=data, config=keys, settings=settings, out=f"runs/sequences/{name}", resume=True)


def accuracy():
    print(fr.report(*map(accuracy_of, ACCURACY), metrics=METRICS).text())
    settings = {method: {"method": method} for method in ("lightgcn", "fedmf")}
    graph = fr.sweep(data="ml-100k", settings=settings, seeds=3, out="runs/sequences/graph", resume=True)
    print(fr.report(graph, metrics=[*METRICS, "hr@10"], digits=3).text())


def cost_of(number):
    name, (keys, grid) = list(COSTS.items())[number]
    out = f"runs/sequences/cost-{number}"
    return fr.sweep(data=DATA[1], config=SMALLER, settings={name: keys}, grid=grid, out=out, resume=True)


def costs():
    print(fr.report(*map(cost_of, range(len(COSTS))), metrics=METRICS, best=True).text())


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    for table in sys.argv[1:] or ("accuracy", "costs"):
        {"accuracy": accuracy, "costs": costs}[table]()
