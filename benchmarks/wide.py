"""Time every method and every command from an empty cache, each beside a floor or a peer.

    python benchmarks/wide.py [methods] [commands] [subclass] [peers] [--against COMMIT] [--seed S] [--size small|large]

The sizes of the data are drawn from the seed, so that nobody tunes to one shape. `--against` runs an earlier commit in
turns with this checkout. `--only A,B` names some methods or commands. `peers` needs FEDJAX_REC_DATA.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from measure import ROOT, SHELL, checked_out, print_machine, print_table
from timeline import PHASES

import fedjax_rec as fr
from fedjax_rec.engine import make_mesh, nbytes, row_bytes
from fedjax_rec.engine.rounds.start import state_shapes
from fedjax_rec.runs.planning.prepare import prepare
from fedjax_rec.studies.bench import bandwidth

ROUNDS = 4
SIZES = {"small": ((300, 1000), (500, 1500)), "large": ((6000, 10_000), (3000, 5000))}  # of the clients and the items
MOST_CLIENTS = {"gpfedrec": 1000}  # its round is quadratic in them
NEEDS = {
    **dict.fromkeys(("fedfm", "ifedrec", "content"), {"data.item_features": "synthetic"}),  # noqa: RUF024
    **dict.fromkeys(("sasrec", "hstu", "gru4rec", "fpmc"), {"data.follow": 0.5}),  # noqa: RUF024
    "fedrec": {"data.feedback": "ratings"},
}
START = "import fedjax_rec as fr\nfr.use_all_cores()\n"
LIBRARIES = "import flax.linen, jax, optax, pandas\njax.jit(abs)(1.0)"
SUBCLASSES = {
    "none": "Own = fr.methods.FedMF",
    "other keys": "class Own(fr.methods.FedMF): presets = {'tuned': fr.methods.FedMF.presets['tuned']}",
    "an `update`": "class Own(fr.methods.FedMF): update = lambda *given: fr.methods.FedMF.update(*given)",
    "an `update`, in tiles": "class Own(fr.methods.FedMF): update, tiled = fr.methods.FedMF.update, True",
}


def drawn(size, seed):
    clients, items = (int(np.random.default_rng([seed, low]).integers(low, high)) for low, high in SIZES[size])
    return {"data.clients": clients, "data.items": items, "data.seed": seed, "rounds": ROUNDS}


def timed(code, source=ROOT, folder=None):
    """The seconds of a new process with an empty cache, and those of each phase. Python's own start is `start`."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "phases.json")
        environment = SHELL | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled", "PYTHONPATH": str(source)}
        words = [sys.executable, Path(__file__).with_name("timeline.py"), out, code]
        start = time.perf_counter()
        done = subprocess.run(words, env=environment, cwd=folder or scratch, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{code}\n{done.stderr}")
        return seconds, json.loads(out.read_text())


def split(seconds, phases):
    """What the phases leave out is Python's start and exit."""
    phases = phases | {"start": phases["start"] + seconds - sum(phases.values())}
    return [f"{seconds:.1f}", *(f"{phases[name]:.1f}" for name in PHASES)]


@cache
def machine():
    """The seconds that the libraries take to start, and the bytes a second that memory moves."""
    return min(timed(LIBRARIES)[0] for _ in range(3)), bandwidth(make_mesh(0))


def floor(keys, runs=1):
    """The libraries' start, and the time to move the rounds' bytes: the state in and out, and each row three times."""
    config, data = prepare([keys], None)
    plan = config.bind(data)
    state = state_shapes(plan, data.train.sizes, ())
    of_clients = 2 * nbytes(state.populations) + 3 * plan.width(data.train.sizes).sum() * row_bytes(plan.storage)
    a_round = config["participation"] * of_clients + 2 * nbytes(state.with_clients())
    start, rate = machine()
    return start + runs * config["rounds"] * a_round / rate


def methods(keys, sources, only):
    rows, gains = [], []
    for name in only or fr.methods.METHODS:
        own = keys | NEEDS.get(name, {}) | {"method": name}
        own["data.clients"] = min(own["data.clients"], MOST_CLIENTS.get(name, np.inf))
        code = f"{START}result = fr.run(config={own})\nresult.recommend(result.data.user_ids[0])"
        ours, *earlier = (timed(code, source) for source in sources)
        rows.append([f"`{name}`", *split(*ours), f"{floor(own):.1f}"])
        for seconds, _ in earlier:
            gains.append(seconds / ours[0])
            rows[-1] += [f"{seconds:.1f}", f"{gains[-1]:.2f}×"]
        print(*rows[-1], file=sys.stderr)
    print_table(["Seconds", "All", *PHASES, "Floor", *(["Earlier", "Gain"] if gains else [])], rows)
    if gains:
        print(f"\nThe geometric mean of the gains is {statistics.geometric_mean(gains):.2f}×.")


def jobs(keys):
    """For each command, in an order that they can run in: its words, its Python, and the runs that it trains."""
    pairs = " ".join(f"--set {key}={x}" for key, x in keys.items())
    of_data = {key: x for key, x in keys.items() if key.startswith("data.")}
    rows = {"data.rows": 10 * keys["data.clients"], "epochs": ROUNDS}
    return {
        "data": (f"data synthetic {pairs.rpartition(' --set')[0]}", f"fr.load('synthetic', {of_data})", 0),
        "run": (f"run {pairs} --out run", f"fr.run(config={keys}, out='run')", 1),
        "recommend": ("recommend run --all --out lists.csv", "fr.load_run('run').recommend().to_csv('lists.csv')", 0),
        "report": ("report run", "fr.report('run').text()", 0),
        "forget": ("forget run --users 1,2", "fr.forget('run', ['1', '2'])", 1),
        "sweep": (
            f"sweep {pairs} --grid server.lr=0.01,0.02,0.04 --seeds 2 --out sweep",
            f"fr.sweep(config={keys}, grid={{'server.lr': [0.01, 0.02, 0.04]}}, seeds=2, out='sweep')",
            6,
        ),
        "tune": (f"tune {pairs} --trials 4 --out tune", f"fr.tune(config={keys}, trials=4, out='tune')", 7),
        "skew": (f"skew {pairs} --out skew", f"fr.skew(config={keys}, out='skew')", 1),
        "audit": (f"audit {pairs} --out audit", f"fr.privacy.audit(config={keys}, out='audit')", 1),
        "unlearn": (
            f"unlearn {' '.join(f'--set {key}={x}' for key, x in rows.items())} --out unlearn",
            f"fr.unlearn(config={rows}, out='unlearn')",
            0,
        ),
    }


def on_command_line(words):
    return f"import sys\nsys.argv[1:] = {words.split()}\nfrom fedjax_rec.cli.main import main\nmain()"


def commands(keys, sources, only):
    rows = []
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for name, (words, call, runs) in jobs(keys).items():
            if only and name not in only:
                continue
            seconds, phases = timed(on_command_line(words), folder=first)
            in_python, _ = timed(START + call, folder=second)
            rows.append([f"`{name}`", *split(seconds, phases), f"{floor(keys, runs):.1f}", f"{in_python:.1f}"])
            print(*rows[-1], file=sys.stderr)
    print_table(["Seconds", "All", *PHASES, "Floor", "In Python"], rows)
    for option in ("--help", "--version"):
        print(f"`{option}` takes {min(timed(on_command_line(option))[0] for _ in range(3)):.2f} s.")


def subclass(keys, sources, only):
    turns = [[timed(f"{START}{own}\nfr.run(Own, config={keys})")[0] for own in SUBCLASSES.values()] for _ in range(2)]
    seconds = np.mean(turns, axis=0)
    rows = [[name, f"{x:.1f} s", f"{x / seconds[0]:.2f}×"] for name, x in zip(SUBCLASSES, seconds, strict=True)]
    print_table(["A subclass of `FedMF` with", "A first run", "Of its parent's"], rows)


ON_DRAWN_DATA = {"methods": methods, "commands": commands, "subclass": subclass}


def main(asked, scratch):
    fr.use_all_cores()
    print_machine()
    sources = [ROOT, *([checked_out(asked.against, scratch)] if asked.against else [])]
    for table in asked.tables or [*ON_DRAWN_DATA, "peers"]:
        if table == "peers":
            import beside_peers

            beside_peers.main(asked.only)
            continue
        for size in [asked.size] if asked.size else SIZES:
            keys = drawn(size, asked.seed)
            print(f"\n{table}: {keys['data.clients']:,} clients, {keys['data.items']:,} items and {ROUNDS} rounds")
            ON_DRAWN_DATA[table](keys, sources, asked.only)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--only", type=lambda names: names.split(","))
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
