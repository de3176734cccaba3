"""Time a round beside FedJAX 0.0.17, on the same model, data, optimiser and steps. About fifteen minutes.

    FEDJAX_REC_DATA=... python benchmarks/speed.py

FedJAX is installed, with our version of JAX, in .venv-fedjax. Both sides run preset `paper` under the protocol
of the papers, whose HR@10 moves within a few rounds, so that a difference in learning would show.
"""

import json
import subprocess
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from measure import command, print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.evaluation.evaluation_set import EvaluationSet

HERE = Path(__file__).parent
CASES = [
    ("fedmf", "ml-100k", 15),
    ("pfedclr", "ml-100k", 5),
    ("fedrecgel", "ml-100k", 15),
    ("fedmf", "amazon-video", 2),
    ("fedrecgel", "amazon-video", 4),
]


def peer_python():
    folder = HERE.parent / ".venv-fedjax"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "fedjax==0.0.17", f"jax=={version('jax')}"], check=True)
    return python


def peer(python, method, name, rounds):
    data = fr.load(name)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data.npz")
        np.savez(
            path,
            items=data.items,
            train=data.train.items,
            train_starts=data.train.starts,
            avoid=data.touched.items,
            avoid_starts=data.touched.starts,
            held_out=data.validation.items,
            candidates=EvaluationSet.of(data, "validation").candidates,
        )
        script = "fedjax_peer_gel.py" if method == "fedrecgel" else "fedjax_peer.py"
        lines = subprocess.check_output([python, HERE / script, method, path, str(rounds)], text=True)
    return pd.DataFrame(map(json.loads, lines.splitlines()))


def main(scratch):
    python, speed, learning = peer_python(), [], []
    print_machine()
    for method, name, rounds in CASES:
        theirs, cache = peer(python, method, name, rounds), str(Path(scratch, method + name))
        keys = {"method": method, "data": name, "preset": "paper", "protocol": "published"}
        ours = command("run", keys | {"rounds": 20, "eval.every": 20}, cache=cache)
        their_s = theirs["seconds"][1:].median()  # the first round compiles
        compile_s, label = ours.summary["timing"]["compile_s"], f"`{method}`, {name}"
        cold = f"{compile_s:.1f} s = {compile_s / their_s:.1f} FedJAX rounds"
        speed.append([label, f"{their_s:.2f} s", f"{ours.round_s:.3f} s", f"{their_s / ours.round_s:.1f}×", cold])
        others = [
            command("run", keys | {"rounds": rounds, "eval.every": rounds, "seed": seed}, cache=cache)
            for seed in (1, 2, 3)
        ]
        learning.append([label, rounds])
        for their, our in (("loss", "loss"), ("hr@10", "val_hr@10")):
            values = [run.table[our].iloc[-1] for run in others]
            learning[-1] += [f"{theirs[their].iloc[-1]:.3f}", f"{min(values):.3f} to {max(values):.3f}"]
    print_table(["A round of", "FedJAX", "Ours", "Ratio", "Our cold compilation"], speed)
    print_table(["", "Round", "Loss, FedJAX", "Ours, 3 seeds", "HR@10, FedJAX", "Ours, 3 seeds"], learning)

    the_default(str(Path(scratch, "default")))
    every_method()


def the_default(cache):
    rows = []
    for name, rounds in (("ml-100k", 10), ("ml-100k", 100), ("ml-1m-order-only", 100)):
        keys = {"data": name, "rounds": rounds}
        cold, warm = (command("run", keys, cache=cache + name + str(rounds), table=None) for _ in range(2))
        saved = command("run", keys)
        rows.append([name, rounds, f"{cold.seconds:.1f} s", f"{warm.seconds:.1f} s", f"{saved.round_s:.3f} s"])
        rows[-1] += [f"{saved.peak_gb:.2f} GB", f"{saved.summary['test']['hr@10']:.3f}"]
    print_table(["Data", "Rounds", "First command", "Again", "A round", "Peak memory", "Test HR@10"], rows)


def every_method():
    """Each method's round on ML-100K, beside `fedmf`'s at the same preset."""
    fr.use_all_cores()
    data, step, seconds = fr.load("ml-100k"), jax.jit(fr.Simulator.round, donate_argnums=1), {}
    methods = [name for name in fr.methods.METHODS if name not in ("popularity", "ease")]  # these have no rounds
    for method in methods:
        sim = fr.build(method, data)
        state, times = sim.init(jax.random.key(0)), []
        for _ in range(11):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(sim, state, sim.hyper))
            times.append(time.perf_counter() - start)
        seconds[method] = np.median(times[1:])
    rows = [[f"`{method}`", f"{s:.3f} s", f"{s / seconds['fedmf']:.1f}×"] for method, s in seconds.items()]
    print_table(["Preset `tuned`, ml-100k", "A round", "Of `fedmf`'s time"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
