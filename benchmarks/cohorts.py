"""The tables of cohorts, clusters and forgetting.

    FEDJAX_REC_DATA=... python benchmarks/cohorts.py [gains] [clusters] [forgetting] [speed]

Each run of a sweep is saved under runs/cohorts as it ends, so the same command continues after an interruption.
"""

import sys
import time

import jax
import numpy as np
from measure import print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.runs.training.programs import compile_rounds

METRICS = ["hr@10", "full_ndcg@10"]
TURNS = 30


def reported(name, keys, settings, sources=("ml-100k", "lastfm-2k")):
    tables = [
        fr.sweep(data=data, config=keys, settings=settings, seeds=3, out=f"runs/cohorts/{name}-{data}", resume=True)
        for data in sources
    ]
    print(fr.report(*tables, metrics=METRICS, digits=3).text())


def gains():
    late = {"network.delay": 10}
    settings = {rule: {"cohort.rule": rule} for rule in ("uniform", "poisson", "loss", "cluster")}
    settings |= {"popular negatives": {"client.sampler": "popularity"}}
    settings |= {"late": late, "late, buffered": late | {"server.rule": "buffered"}}
    keys = {"method": "lightgcn", "participation": 0.1, "rounds": 300, "eval.every": 20, "engine.classes": 2}
    reported("gains", keys, settings)


def clusters():
    settings = {"perfedrec": {}, "no cluster's table": {"cluster.lr": 0}}
    keys = {
        "method": "perfedrec",
        "eval.every": 20,
        "engine.classes": 3,
        "engine.tile": 0,
    }  # popular negatives have no tiles
    reported("clusters", keys, settings)
    reported("paper", keys | {"preset": "paper"}, settings, ["ml-100k"])


def forgetting():
    """A tenth of ML-100K's users. The times are of whole calls, once their programs are compiled."""
    data = fr.load("ml-100k")
    users = np.random.default_rng(0).choice(data.user_ids, data.users // 10, replace=False)
    for method in ("calibrated-sam", "fcf"):
        result = fr.run(method, data)
        print(fr.privacy.audit_forgetting(result, users))
        for strategy in ("warm", "exact"):
            start = time.perf_counter()
            fr.forget(result, users, strategy)
            print(f"{method}, {strategy}: {time.perf_counter() - start:.1f} s")


def rounds_of(sim):
    """Yields the seconds of one round after another, once every client has been heard."""

    def first():
        return sim.round(sim.init(jax.random.key(0)), {"participation": 1.0})[0]

    advance, state = compile_rounds(sim, sim.hyper, None, False, False, first)
    while True:
        start = time.perf_counter()
        state, _ = jax.block_until_ready(advance(state, 1))
        yield time.perf_counter() - start


def speed():
    """The default method on 100,000 clients. The rules take their rounds in turns."""
    data = fr.load("synthetic", {"data.clients": 100_000})
    settings = {rule: {"cohort.rule": rule} for rule in ("uniform", "poisson", "loss", "cluster")}
    settings["popular negatives"] = {"client.sampler": "popularity"}
    rows = []
    for share in (0.01, 0.1):
        keys = {"participation": share, "engine.classes": 3, "engine.tile": 0}  # popular negatives have no tiles
        runs = [rounds_of(fr.build(data=data, config=keys | own)) for own in settings.values()]
        uniform, *others = np.median([list(map(next, runs)) for _ in range(TURNS)], axis=0)
        rows.append([share, f"{1000 * uniform:.1f} ms", *(f"{x / uniform:.2f}×" for x in others)])
    print_table(["participation", *settings], rows)


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    TABLES = {table.__name__: table for table in (gains, clusters, forgetting, speed)}
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
