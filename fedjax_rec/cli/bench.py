"""The `bench` command."""

import json
from typing import Annotated

import jax
import pandas as pd
from typer import Option

from fedjax_rec.config import KEYS
from fedjax_rec.engine import make_mesh
from fedjax_rec.storage import devices_in_words
from fedjax_rec.storage.store import environment
from fedjax_rec.studies.bench import CLIENTS, ITEMS, bandwidth, timed_sizes

from .output import say, show_table
from .startup import start_jax

_COLUMNS = {
    "clients": ("clients", "{:,}"),
    "round_s": ("a round", "{:.4f} s"),
    "clients_per_s": ("clients a second", "{:,.0f}"),
    "compile_s": ("compiling", "{:.1f} s"),
    "peak_memory_gb": ("peak memory", "{:.2f} GB"),
    "bandwidth_share": ("of the bandwidth", "{:.1%}"),
}


def bench_command(
    clients: Annotated[str, Option(metavar="N,N", help="The sizes.")] = ",".join(map(str, CLIENTS)),
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time a few rounds at several sizes on this machine's device."""
    sizes = [KEYS["data.clients"].check("--clients", size) for size in clients.split(",")]
    start_jax(None, {}, None)
    jax.config.update("jax_enable_compilation_cache", False)  # or a second bench would not time the compiler
    mesh = make_mesh(0)
    machine = environment(mesh.size)
    rate = bandwidth(mesh)
    rows = []
    for row in timed_sizes(sizes, rate):
        rows.append(row)
        if "skipped" in row:
            say(f"Skipped {row['clients']:,} clients: {row['skipped']}.", stderr=as_json)
        else:
            say(f"Timed {row['clients']:,} clients.", stderr=True)
    if as_json:
        print(json.dumps(machine | {"bandwidth_gb_per_s": rate / 1e9, "sizes": rows}))
        return
    say(f"The default method with {ITEMS:,} synthetic items, on {devices_in_words(machine)}", "bold")
    cells = [[form.format(row[name]) for name, (_, form) in _COLUMNS.items()] for row in rows if "skipped" not in row]
    show_table(pd.DataFrame(cells, columns=[title for title, _ in _COLUMNS.values()]))
    say(f"The measured bandwidth is {rate / 1e9:,.0f} GB/s. Its share counts only the bytes that a round must move.")
