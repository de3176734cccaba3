"""Read and split ten million rows with text ids, beside `pandas.read_csv`. About two minutes.

    python benchmarks/reading.py [ROWS]

With 32000000, the file is as large as MovieLens 32M.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_machine, print_table

READERS = {
    "`pandas.read_csv`": "pd.read_csv(path, dtype={'user': str, 'item': str})",
    "`fr.load`": "fr.load(path).fingerprint",
}
TIMED = """
import sys, time, pandas as pd, fedjax_rec as fr
path, start = sys.argv[1], time.perf_counter()
{}
seconds = time.perf_counter() - start
print(seconds, next(int(line.split()[1]) for line in open('/proc/self/status') if 'VmHWM' in line) * 1024 / 1e9)
"""


def write(path, rows):
    """Shuffled rows: a user for each 50 of them, and items of skewed popularity."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(rows // 50, size=rows), (50_000 * rng.random(rows) ** 3).astype(int)
    columns = {
        "user": pd.Categorical.from_codes(users, [f"u{i}" for i in range(rows // 50)]),
        "item": pd.Categorical.from_codes(items, [f"i{i}" for i in range(50_000)]),
        "rating": rng.integers(1, 6, rows),
        "timestamp": rng.integers(10**9, 2 * 10**9, rows),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def main(most, folder):
    print_machine()
    table, ours = [], []
    for rows in (most // 10, most):
        write(path := Path(folder, "ratings.csv"), rows)
        outputs = (
            subprocess.check_output([sys.executable, "-c", TIMED.format(code), path]) for code in READERS.values()
        )
        (their_s, _), (our_s, peak) = (map(float, output.split()) for output in outputs)
        ours.append(our_s)
        table.append([f"{rows:,}", f"{their_s:.1f} s", f"{our_s:.1f} s", f"{our_s / their_s:.1f}×", f"{peak:.2f} GB"])
    print_table(["Rows", *READERS, "Ratio", "Our peak memory"], table)
    print(f"\nTen times the rows take {ours[1] / ours[0]:.1f} times as long.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000, scratch)
