"""The `peers` of wide.py: a round beside other programs' on the same model, data, optimiser and steps.

A feature that no other program has is timed beside our own round without it.
"""

import os
import sys
import time

import numpy as np
import scipy
from measure import command, print_table
from parts import round_seconds
from peers import lines_of, rounds_of

import fedjax_rec as fr
from fedjax_rec.data import timelines

PEERS = {"fedjax": "FedJAX", "pfl": "pfl-research", "flower": "Flower"}
# The method, the data, the rounds after which both sides' learning is compared, and the peers.
CASES = [
    ("fedmf", "ml-100k", 5, PEERS),
    ("pfedclr", "ml-100k", 5, ["fedjax"]),
    ("fedrecgel", "ml-100k", 15, ["fedjax"]),
    ("fedmf", "amazon-video", 2, ["fedjax"]),
]


def row(label, peer, theirs, ours):
    cells = [label, peer, f"{theirs:.3g} s", f"{ours:.3g} s", f"{theirs / ours:.3g}×"]
    print(*cells, sep=" | ", file=sys.stderr)  # at once, so that a peer's failure loses no earlier figure
    return cells


def simulators():
    """At preset `paper` and under the papers' protocol, whose HR@10 moves soon, so that a difference would show."""
    learning = []
    for method, name, rounds, peers in CASES:
        keys = {"method": method, "data": name, "preset": "paper", "protocol": "published", "eval.every": rounds}
        label = f"`{method}`, {name}"
        long = 100 if method == "fedrecgel" else 30
        ours = command("run", keys | {"rounds": long})
        short = command("run", keys | {"rounds": rounds, "seed": 1})
        for peer in peers:
            theirs = rounds_of(peer, method, name, rounds)
            their_s = theirs["seconds"][1:].median()  # the first round compiles, or starts the workers
            if peer == "pfl":  # it ran on one core, and is credited with perfect scaling
                their_s /= os.cpu_count()
            yield row(f"{label}, in a run of {long}", PEERS[peer], their_s, ours.round_s)
            if peer == "fedjax":
                yield row(f"{label}, in a run of {rounds}", PEERS[peer], their_s, short.round_s)
            learning.append([label, PEERS[peer], rounds])
            for their, our in (("loss", "loss"), ("hr@10", "val_hr@10")):
                values = " and ".join(f"{run.table[our].iloc[rounds - 1]:.3f}" for run in (ours, short))
                learning[-1] += [f"{theirs[their].iloc[-1]:.3f}", values]
    print_table(["", "Peer", "Round", "Their loss", "Ours, 2 seeds", "Their HR@10", "Ours, 2 seeds"], learning)


def pytorch():
    """The rounds that visit as many clients as the data has, beside a central epoch in batches of the cohort's size."""
    for name in ("amazon-sports", "ml-1m-order-only"):
        data = fr.load(name)
        config = fr.build("sasrec", data).plan.config
        a_pass = round(1 / config["participation"])
        ours = command("run", {"method": "sasrec", "data": name, "rounds": 2 * a_pass, "eval.users": 100})
        arrays = {
            "items": data.items,
            "starts": data.train.starts,
            "timelines": timelines(data),
            "batch": config["participation"] * data.users,
            "rate": config["server.lr"],
            **{name: config[f"model.{name}"] for name in ("dim", "blocks", "dropout")},
            **{name: config[f"sequence.{name}"] for name in ("window", "negatives")},
        }
        for softmax, peer in (("own", "PyTorch, our loss"), ("shared", "PyTorch, one set of negatives a batch")):
            seconds = lines_of("torch", "sasrec_peer.py", arrays, softmax, 2)["seconds"].median()
            yield row(f"`sasrec`, a pass over {name}", peer, seconds, ours.round_s * a_pass)


def implicit():
    """With its default solver, three steps of conjugate gradients, and one BLAS thread, as it advises."""
    data = fr.load("ml-1m-order-only")
    arrays = {"items": data.items, "starts": data.train.starts, "train": data.train.items}
    theirs = lines_of("implicit", "implicit_peer.py", arrays, str(fr.methods.FCF.presets["tuned"]["model.dim"]), 15)
    ours = command("run", {"data": "ml-1m-order-only", "method": "fcf"})
    yield row("`fcf`, ml-1m-order-only", "`implicit`'s ALS", theirs["seconds"].median(), ours.round_s)


def power_method():
    """SciPy's two sparse products, and the same two dense ones and eigensolver, on every core."""
    data = fr.load("gowalla")
    ours = command("run", {"data": "gowalla", "method": "gfcf", "eval.users": 1000})
    X = data.train.matrix(data.items).astype(np.float32)
    X = (X / np.sqrt(X.sum(axis=1))[:, None] / np.sqrt(X.sum(axis=0).clip(1))[None]).tocsr()
    rank = int(fr.methods.GFCF.presets["tuned"]["model.dim"])
    V = np.random.default_rng(0).standard_normal((data.items, rank), np.float32)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        product = X.T @ (X @ V)
        squares, rotation = scipy.linalg.eigh(product.T @ product)
        V = product @ (rotation / np.sqrt(squares))
        seconds.append(time.perf_counter() - start)
    yield row(f"`gfcf`, gowalla, in {ours.peak_gb:.1f} GB", "SciPy", np.median(seconds), ours.round_s)


def silos():
    names = {"rate": "client.lr", "batch": "client.batch_size", "dim": "model.dim", "decay": "private.weight_decay"}
    names |= {"server_rate": "server.lr", "server_decay": "server.weight_decay"}
    for alpha in (100, 0.1):
        keys = {"data.silos": 20, "data.silo_alpha": alpha}
        data = fr.load("ml-1m-order-only", keys)
        config = fr.build("fedmf", data).plan.config
        arrays = {"items": data.items, "starts": data.train.starts, "train": data.train.items, "silo_of": data.silo_of}
        arrays |= {name: config[key] for name, key in names.items()}
        keys |= {"data": "ml-1m-order-only", "method": "fedmf", "client.negatives": 4}  # as the peers draw
        ours = command("run", keys | {"rounds": 6, "eval.every": 6})
        for peer, title in (("fedjax", "FedJAX"), ("torch", "a PyTorch loop")):
            theirs = lines_of(peer, "silo_peer.py", arrays, peer, 4)["seconds"][1:].median()
            yield row(f"`fedmf`, 20 silos of ml-1m-order-only at α = {alpha}", title, theirs, ours.round_s)


def own():
    rules = "mean", "median", "trimmed-mean"
    for clients in (2000, 20_000):
        data = fr.load("synthetic", {"data.clients": clients})
        mean, *others = round_seconds(data, [{"method": "fedmf", "server.rule": rule} for rule in rules], 7)
        for rule, seconds in zip(rules[1:], others, strict=True):
            yield row(f"`{rule}`, {clients:,} clients", "our mean", mean, seconds)
    pooled, each = round_seconds(fr.load("ml-100k"), [{}, {"upload.bits": 4}], 7)
    yield row("the default with `upload.bits=4` after its noise, ml-100k", "our pooled noise", pooled, each)
    probes = [fr.theory.Skew(), fr.theory.Gamma()]
    for name, source in {"ml-100k": fr.load("ml-100k"), "20,000 clients": data}.items():
        plain, measured = round_seconds(source, [{}, {"probes": probes}], 10)
        yield row(f"the default with skew and γ, {name}", "our plain round", plain, measured)


GROUPS = {group.__name__: group for group in (simulators, pytorch, implicit, power_method, silos, own)}


def main(only):
    rows = [row for name in only or GROUPS for row in GROUPS[name]()]
    print_table(["A round of", "Peer", "Theirs", "Ours", "Times as fast"], rows)
