"""A round of `fcf` beside an iteration of the `implicit` package's ALS, on the same cores, data and d.

pip install implicit
FEDJAX_REC_DATA=... python benchmarks/als.py [--million]
"""

import os
import statistics
import sys

import numpy as np
import scipy
from implicit.cpu.als import AlternatingLeastSquares
from measure import command, print_machine, print_table
from threadpoolctl import threadpool_limits

import fedjax_rec as fr

DATA = "ml-1m-order-only"


def peer_seconds(data, dim):
    """With its default solver, three steps of conjugate gradients, and one BLAS thread, as it advises."""
    seconds, matrix = [], scipy.sparse.csr_matrix(data.train.matrix(data.items), dtype=np.float32)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(dim, 20, alpha=7.0, iterations=15, num_threads=os.cpu_count(), random_state=0)
        model.fit(matrix, show_progress=False, callback=lambda _, elapsed, __: seconds.append(elapsed))
    return statistics.median(seconds)


def main():
    print_machine()
    ours, default = (command("run", {"data": DATA, "method": method}) for method in ("fcf", "calibrated-sam"))
    peer = peer_seconds(fr.load(DATA), fr.methods.FCF.presets["tuned"]["model.dim"])
    compiling = [run.summary["timing"]["compile_s"] for run in (ours, default)]
    cases = {
        "a round, beside `implicit`": (ours.round_s, peer),
        "compiling, beside the default": compiling,
        "the whole command, beside the default's 100 rounds": (ours.seconds, default.seconds),
    }
    rows = [[name, f"{a:.3f} s", f"{b:.3f} s", f"{a / b:.2f}"] for name, (a, b) in cases.items()]
    print_table(["ML-1M", "`fcf`", "Peer", "Ratio"], rows)
    rows = []
    for clients in (100_000, 1_000_000) if "--million" in sys.argv else ():
        keys = {"method": "fcf", "data.clients": clients, "data.items": 10_000, "rounds": 3, "eval.users": 10_000}
        run = command("run", keys)
        each = run.round_s / run.summary["data"]["interactions"]
        rows.append([f"{clients:,}", f"{run.round_s:.2f} s", f"{each * 1e9:.0f} ns", f"{run.peak_gb:.2f} GB"])
    print_table(["Clients", "A round", "An interaction", "Peak memory"], rows)


if __name__ == "__main__":
    main()
