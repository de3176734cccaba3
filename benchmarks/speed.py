"""Time a round beside FedJAX 0.0.17, on the same model, data, optimiser and steps. About ten minutes.

    FEDJAX_REC_DATA=... python benchmarks/speed.py

FedJAX is installed, with our version of JAX, in .venv-fedjax. Both sides run preset `paper` under the protocol
of the papers, whose HR@10 moves within a few rounds, so that a difference in learning would show.
"""

import json
import subprocess
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from measure import command, print_machine, print_table

import fedjax_rec as fr
from fedjax_rec.evaluation.exam import Exam

HERE = Path(__file__).parent
CASES = [("fedmf", "ml-100k", 15), ("pfedclr", "ml-100k", 5), ("fedmf", "amazon-video", 2)]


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
            candidates=Exam.of(data, "validation").candidates,
        )
        lines = subprocess.check_output([python, HERE / "fedjax_peer.py", method, path, str(rounds)], text=True)
    return pd.DataFrame(map(json.loads, lines.splitlines()))


def main(scratch):
    python, speed, learning = peer_python(), [], []
    print_machine()
    for method, name, rounds in CASES:
        theirs, cache = peer(python, method, name, rounds), str(Path(scratch, method + name))
        keys = {"method": method, "data": name, "preset": "paper", "protocol": "published"}
        ours = command("run", keys | {"rounds": 20, "eval.every": 1}, cache=cache)
        their_s = theirs["seconds"][1:].median()  # the first round compiles
        compile_s, label = ours.summary["timing"]["compile_s"], f"`{method}`, {name}"
        cold = f"{compile_s:.1f} s = {compile_s / their_s:.1f} FedJAX rounds"
        speed.append([label, f"{their_s:.2f} s", f"{ours.round_s:.3f} s", f"{their_s / ours.round_s:.1f}×", cold])
        others = [command("run", keys | {"rounds": rounds, "eval.every": 1, "seed": s}, cache=cache) for s in (1, 2, 3)]
        for at in (1, rounds):
            a, b = theirs.iloc[at - 1], pd.DataFrame(run.table.iloc[at - 1] for run in (ours, *others))
            learning.append([label, at])
            for their, our in (("loss", "loss"), ("hr@10", "val_hr@10")):
                learning[-1] += [f"{a[their]:.3f}", f"{b[our].min():.3f} to {b[our].max():.3f}"]
    print_table(["A round of", "FedJAX", "Ours", "Ratio", "Our cold compilation"], speed)
    print_table(["", "Round", "Loss, FedJAX", "Ours, 4 seeds", "HR@10, FedJAX", "Ours, 4 seeds"], learning)

    rows = []
    for name in ("ml-100k", "ml-1m-order-only"):
        ours = command("run", {"data": name, "rounds": 20})
        rows.append(
            [
                name,
                f"{ours.round_s:.3f} s",
                f"{ours.summary['timing']['compile_s']:.1f} s",
                f"{ours.peak_gb:.2f} GB",
            ]
        )
    print_table(["The default on", "A round", "Cold compilation", "Peak memory"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
