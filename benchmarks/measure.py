"""What the benchmarks share: a timed command with its peak memory, and Markdown output."""

import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
SHELL = dict(os.environ)  # before `use_all_cores` adds our flags for XLA, which no peer or earlier commit may inherit
TWO_SIZES = {
    "ML-100K": {"data": "ml-100k"},
    "100,000 synthetic clients": {"data.clients": 100_000, "eval.users": 5000},
}


@dataclass
class Measured:
    seconds: float
    peak_gb: float
    summary: dict
    table: pd.DataFrame  # the command's history.csv, results.csv or skew.csv
    runs: list  # a sweep's summaries

    @property
    def round_s(self):
        return self.summary["timing"]["round_s"]


def command(name, keys, *arguments, cache=None, table="history.csv", source=None):
    """Run `fedjax-rec NAME` in a new process. Without a `cache` folder it compiles cold.

    With no `table` to read, nothing is saved. `source` is a folder with another version of the package.
    """
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        words = [sys.executable, "-m", "fedjax_rec", name, *(["--out", out] if table else []), *arguments]
        words += [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
        environment = SHELL | {"JAX_COMPILATION_CACHE_DIR": cache or str(Path(scratch, "compiled"))}
        start = time.perf_counter()
        process = subprocess.Popen(words, env=environment, cwd=source, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"Failed: {' '.join(map(str, words))}")
        summary = json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else {}
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        runs = [json.loads(path.read_text()) for path in sorted(out.glob("runs/*/summary.json"))]
        return Measured(seconds, peak, summary, table and pd.read_csv(out / table), runs)


def checked_out(commit, folder):
    """The `folder`, with that commit's package in it. Its bytecode is compiled, as an installed package's is."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "fedjax_rec"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for package in (folder, ROOT):
        compileall.compile_dir(Path(package, "fedjax_rec"), quiet=1)
    return folder


def print_machine():
    print(f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, JAX {version('jax')}")


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
