"""The other simulators, each in an environment of its own, with no telemetry and no network but loopback."""

import json
import subprocess
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from measure import SHELL

import fedjax_rec as fr
from fedjax_rec.evaluation.evaluation_set import EvaluationSet

HERE = Path(__file__).parent
NEEDS = {
    "fedjax": ["fedjax==0.0.17", f"jax=={version('jax')}"],
    "pfl": ["pfl==0.6.0", "torch==2.13.0"],
    "torch": ["torch==2.13.0", "numpy"],
    "implicit": ["implicit", "threadpoolctl"],
    "flower": ["flwr[simulation]==1.42.0", "torch==2.13.0"],
}
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then takes 127.0.0.1 for its address
}
# A network namespace of its own, which needs Linux, and util-linux and iproute2.
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def python_of(peer):
    folder = HERE.parent / f".venv-{peer}"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *NEEDS[peer]], check=True)
    return folder / "bin" / "python"


def lines_of(peer, script, arrays, variant, rounds):
    """Run a peer's script on a file of these arrays. Each line of JSON that it prints is a row."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data.npz")
        np.savez(path, **arrays)
        network = LOOPBACK_ONLY if peer == "flower" else []
        words = [*network, python_of(peer), HERE / script, variant, path, str(rounds)]
        lines = subprocess.check_output(words, text=True, env=SHELL | QUIET).splitlines()
    return pd.DataFrame(json.loads(line) for line in lines if line.startswith('{"seconds"'))


def rounds_of(peer, method, name, rounds):
    """A row for each round: its seconds, the clients' mean loss, and the validation HR@10."""
    data = fr.load(name)
    arrays = {
        "items": data.items,
        "train": data.train.items,
        "train_starts": data.train.starts,
        "avoid": data.touched.items,
        "avoid_starts": data.touched.starts,
        "held_out": data.validation.items,
        "candidates": EvaluationSet.of(data, "validation").candidates,
    }
    return lines_of(peer, f"{peer}_peer{'_gel' if method == 'fedrecgel' else ''}.py", arrays, method, rounds)
