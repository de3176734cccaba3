"""Time a round beside FedJAX, pfl-research and Flower, on the same model, data, optimiser and steps.

    FEDJAX_REC_DATA=... python benchmarks/speed.py

All sides run preset `paper` under the protocol of the papers, whose HR@10 moves within a few rounds, so that a
difference in learning would show.
"""

import os
import tempfile
from pathlib import Path

from measure import command, print_machine, print_table
from peers import rounds_of

PEERS = {"fedjax": "FedJAX", "pfl": "pfl-research", "flower": "Flower"}
CASES = [
    ("fedmf", "ml-100k", 5, PEERS),
    ("pfedclr", "ml-100k", 5, ["fedjax"]),
    ("fedrecgel", "ml-100k", 15, ["fedjax"]),
    ("fedmf", "amazon-video", 2, ["fedjax"]),
]


def against_peers(scratch, cases=CASES):
    speed, learning = [], []
    for method, name, rounds, peers in cases:
        keys = {"method": method, "data": name, "preset": "paper", "protocol": "published"}
        label, cache = f"`{method}`, {name}", str(Path(scratch, method + name))
        # One length for all our runs, so that they share their size classes and their compiled programs.
        keys |= {"rounds": 100 if method == "fedrecgel" else 30, "eval.every": rounds}
        ours, *others = (command("run", keys | {"seed": seed}, cache=cache) for seed in range(3))
        for peer in peers:
            theirs = rounds_of(peer, method, name, rounds)
            their_s = theirs["seconds"][1:].median()  # the first round compiles, or starts the workers
            if peer == "pfl":  # it ran on one core, and is credited with perfect scaling
                their_s /= os.cpu_count()
            times = f"{their_s:.2f} s", f"{ours.round_s:.3f} s", f"{their_s / ours.round_s:.1f}×"
            speed.append([label, PEERS[peer], *times, f"{ours.summary['timing']['compile_s']:.1f} s"])
            learning.append([label, PEERS[peer], rounds])
            for their, our in (("loss", "loss"), ("hr@10", "val_hr@10")):
                values = [run.table[our].iloc[rounds - 1] for run in (ours, *others)]
                learning[-1] += [f"{theirs[their].iloc[-1]:.3f}", f"{min(values):.3f} to {max(values):.3f}"]
    print_table(["A round of", "Peer", "Theirs", "Ours", "Ratio", "Our cold compilation"], speed)
    print_table(["", "Peer", "Round", "Their loss", "Ours, 3 seeds", "Their HR@10", "Ours, 3 seeds"], learning)


def main(scratch):
    print_machine()
    against_peers(scratch)
    the_default(str(Path(scratch, "default")))


def the_default(cache):
    rows = []
    for name, rounds in (("ml-100k", 10), ("ml-100k", 100), ("ml-1m-order-only", 100)):
        keys = {"data": name, "rounds": rounds}
        cold, warm = (command("run", keys, cache=cache + name + str(rounds), table=None) for _ in range(2))
        saved = command("run", keys, cache=cache + name + str(rounds))
        rows.append([name, rounds, f"{cold.seconds:.1f} s", f"{warm.seconds:.1f} s", f"{saved.round_s:.3f} s"])
        rows[-1] += [f"{cold.peak_gb:.2f} GB", f"{saved.summary['test']['hr@10']:.3f}"]
    print_table(["Data", "Rounds", "First command", "Again", "A round", "Peak memory", "Test HR@10"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
