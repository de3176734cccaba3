"""Time every method's round in this environment and in another, in turns, to find one that new libraries slow down.

FEDJAX_REC_DATA=... python benchmarks/stacks.py OTHER_PYTHON [METHOD ...]

Both run this checkout, at the method's tuned preset on ML-100K.
"""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from measure import print_table

ROOT = Path(__file__).parents[1]
TURNS = 5
SECONDS_A_TURN = 0.3


def serve():
    """For each method named on the input, print the median time of a few of its rounds, as a run compiles them."""
    sys.path.insert(0, str(ROOT))
    import jax

    import fedjax_rec as fr
    from fedjax_rec.runs.training.programs import compile_rounds, first_state

    def compiled(method):
        ratings = {"data.feedback": "ratings"} if fr.methods.METHODS[method].task.rated else {}
        sim = fr.build(method, "ml-100k", ratings)
        return compile_rounds(
            sim, sim.hyper, None, False, False, lambda: first_state(sim, jax.random.key(0), sim.hyper)
        )

    fr.use_all_cores()
    print(f"Python {sys.version.split()[0]}, JAX {version('jax')}", flush=True)
    current = None
    for method in map(str.strip, sys.stdin):
        if method != current:
            jax.clear_caches()
            advance, state = compiled(method)
            current = method
        times = []
        while sum(times) < SECONDS_A_TURN:
            start = time.perf_counter()
            state, _ = jax.block_until_ready(advance(state, 1))
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


def main(other, *methods):
    from fedjax_rec.methods import METHODS

    def ask(workers, method):
        for worker in workers:
            print(method, file=worker.stdin, flush=True)
        return [float(worker.stdout.readline()) for worker in workers]

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [stack.enter_context(subprocess.Popen([x, __file__], **pipes)) for x in (sys.executable, other)]
        names = [worker.stdout.readline().strip() for worker in workers]
        rows = []
        for method in methods or METHODS:
            ask(workers, method)  # both compile at once, and that turn does not count
            turns = [[ask([worker], method)[0] for worker in workers] for _ in range(TURNS)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            rows.append([f"`{method}`", f"{1000 * ours:.3g} ms", f"{1000 * theirs:.3g} ms", f"{theirs / ours:.2f}"])
            print(*rows[-1], file=sys.stderr)
    print_table(["A round", *names, "Ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
