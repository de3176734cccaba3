"""The default method on real data, and from 10,000 to 1,000,000 clients; a small cohort; and one device against two.

FEDJAX_REC_DATA=... python benchmarks/scale.py
"""

import tempfile

from measure import command, print_machine, print_table

from fedjax_rec.config.resolver import resolve
from fedjax_rec.runs.planning.memory import estimate

CLIENTS = {10_000: 15, 100_000: 5, 1_000_000: 3}  # and their rounds


def synthetic(clients):
    return {"data.clients": clients, "data.items": 10_000, "rounds": CLIENTS[clients]}


def on_real_data():
    rows = []
    for name in ("ml-100k", "ml-1m-order-only"):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (command("run", {"data": name}, cache=cache, table=None) for _ in range(2))
            saved = command("run", {"data": name}, cache=cache)
        rows.append([name, f"{cold.seconds:.1f} s", f"{warm.seconds:.1f} s", f"{saved.round_s:.3f} s"])
        rows[-1] += [f"{cold.peak_gb:.2f} GB", f"{saved.summary['test']['hr@10']:.3f}"]
    print_table(["Data", "First command", "Again", "A round", "Peak memory", "Test HR@10"], rows)


def main():
    print_machine()
    on_real_data()
    runs, rows, first = [command("run", synthetic(clients)) for clients in CLIENTS], [], None
    for clients, run in zip(CLIENTS, runs, strict=True):
        cost = run.round_s / (5 * (run.summary["data"]["interactions"] - 2 * clients))
        first = first or cost
        guess = estimate(resolve([synthetic(clients)]), None, saved=True).host / 1e9
        rows.append([f"{clients:,}", f"{run.round_s:.3f} s", f"{cost * 1e9:.0f} ns ({cost / first:.2f}×)"])
        rows[-1] += [f"{run.peak_gb:.2f} GB", f"{guess:.2f} GB", f"{run.seconds:.0f} s"]
    print_table(["Clients", "A round", "A training sample", "Peak memory", "Estimate", "Whole command"], rows)

    few = command("run", synthetic(1_000_000) | {"participation": 0.01, "rounds": 10, "eval.users": 1000})
    print(
        f"\nparticipation=0.01 of 1,000,000: {few.round_s:.3f} s, {few.round_s / runs[-1].round_s:.1%} of a full round."
    )

    skew = command("skew", synthetic(1_000_000))
    print(f"skew on 1,000,000: {skew.round_s:.1f} s a round, {skew.seconds:.0f} s in all, and {skew.peak_gb:.2f} GB.")

    with tempfile.TemporaryDirectory() as cache:
        keys = synthetic(100_000) | {"eval.users": 1000}
        one, two = (command("run", keys | {"devices": count}, cache=cache).round_s for count in (1, 2))
    print(f"100,000 clients: {one:.3f} s a round on one device, {two:.3f} s on two: {one / two:.2f}×.")


if __name__ == "__main__":
    main()
