"""The `fedjax-rec` command."""

import atexit
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from fedjax_rec import __version__
from fedjax_rec.errors import InputError

from . import options, results, training
from .output import exit_on_signal, say, show_table

if TYPE_CHECKING:
    import pandas as pd

_MOST_SILOS = 50
_BENCH_COLUMNS = {
    "clients": "{clients:,}",
    "a round": "{round_s:.4f} s",
    "clients a second": "{clients_per_s:,.0f}",
    "compiling": "{compile_s:.1f} s",
    "peak memory": "{peak_memory_gb:.2f} GB",
    "of the bandwidth": "{bandwidth_share:.1%}",
}

app = Typer(
    help="Simulate federated recommendation, a whole round as one compiled function.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedjax-rec {__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def bench_command(
    clients: Annotated[str, Option(metavar="N,N", help="The sizes.")] = "1000,10000,100000,1000000",
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time a few rounds at several sizes on this machine's device."""
    import jax
    import pandas as pd

    from fedjax_rec.config import KEYS
    from fedjax_rec.engine import make_mesh
    from fedjax_rec.storage import devices_in_words
    from fedjax_rec.storage.store import environment
    from fedjax_rec.studies.bench import ITEMS, bandwidth, timed_sizes

    sizes = [KEYS["data.clients"].check("--clients", size) for size in clients.split(",")]
    options.start_jax({})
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
    timed = [row for row in rows if "skipped" not in row]
    show_table(pd.DataFrame({title: [form.format(**row) for row in timed] for title, form in _BENCH_COLUMNS.items()}))
    say(f"The measured bandwidth is {rate / 1e9:,.0f} GB/s. Its share counts only the bytes that a round must move.")


def data_command(
    source: options.Source,
    as_json: Annotated[bool, Option("--json", help="Print the counts and the fingerprint as JSON.")] = False,
    pairs: options.Set = None,
) -> None:
    """Read and split a data set, and say what was found."""
    import pandas as pd

    from fedjax_rec.data import silo_table
    from fedjax_rec.runs.planning import load

    data = load(source, options.assignments(pairs, "--set"))
    if as_json:
        print(json.dumps(data.summary()))
        return
    sizes = data.train.sizes
    facts = {name: f"{value:,}" if isinstance(value, int) else value for name, value in data.summary().items()}
    facts["training items a user"] = f"{sizes.min():,} to {sizes.max():,}, mean {sizes.mean():.1f}"
    show_table(pd.DataFrame(facts.items(), columns=["data", source]))
    say(data.some_ids())
    if data.silo_of is not None:
        _show_silos(silo_table(data))
    for note in data.notes:
        say(note)


def _show_silos(table: "pd.DataFrame") -> None:
    largest = table.sort_values("users", ascending=False, kind="stable")[:_MOST_SILOS]
    show_table(largest.round(3).astype(str))
    if len(largest) < len(table):
        say(f"Those are the largest {len(largest)} of the {len(table):,} silos.")
    unlike, at_random = table[["distance", "at_random"]].T @ table["users"] / table["users"].sum()
    say(
        "distance: the share of a silo's interactions that would have to be with other items, for its mix of items to "
        f"be everyone's. Its mean over users is {unlike:.3f}, and would be {at_random:.3f} if dealt at random."
    )


def export_command(
    source: Annotated[str, Argument(metavar="NAME|PATH|DIR", help="A data set; or with --model, the --out of a run.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for a split; the files bear its name.")
    ] = None,
    layout: Annotated[str, Option(metavar="ncf|recbole", help="The tool that will read the split.")] = "ncf",
    model: Annotated[
        Path | None, Option(metavar="FILE", help="A new .npz or .parquet file for the embeddings.")
    ] = None,
    server_only: Annotated[
        bool, Option("--server-only", help="Write only what the server holds, and nothing of any user.")
    ] = False,
    method: options.MethodName = None,
    pairs: options.Set = None,
) -> None:
    """Write a data set's split, or a run's embeddings, for another tool."""
    from fedjax_rec.runs.export import export
    from fedjax_rec.runs.export_model import check_model_file, export_model
    from fedjax_rec.runs.load_run import load_run
    from fedjax_rec.runs.planning import load

    if model and not out:
        check_model_file(model)
        options.start_jax({})
        result = load_run(source, method=method, config=options.imported_keys(pairs))
        lines = [*export_model(result, model, server_only), f"Saved in {model}."]
    elif out and not (model or server_only or method):
        lines = list(map(str, export(load(source, options.assignments(pairs, "--set")), out, layout)))
    else:
        raise InputError(
            "Give a data set and --out DIR for its split, or a run's folder and --model FILE for its model."
        )
    for line in lines:
        say(line)


def methods_command(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Show every key of this method's presets.")] = None,
) -> None:
    """List the methods, or one method's presets."""
    import pandas as pd

    from fedjax_rec.config import find_method, imported, resolve
    from fedjax_rec.methods import METHODS

    if name is None:
        rows = [(name, ", ".join(sorted(method.presets)), method.source) for name, method in METHODS.items()]
        show_table(pd.DataFrame(rows, columns=["method", "presets", "source"]))
        return
    method = find_method(imported("method", name))
    choices = {preset: {"preset": preset} for preset in sorted(method.presets, reverse=True)}
    for mechanism, presets in method.mechanism_presets.items():
        choices |= {f"{x}, {mechanism}": {"preset": x, "privacy.mechanism": mechanism} for x in presets}
    configs = {title: resolve([{"method": method} | keys]) for title, keys in choices.items()}
    table = pd.DataFrame({title: {k: str(x) for k, x in c.values.items()} for title, c in configs.items()}).fillna("")
    say(f"{method.name}: {method.source}", "bold")
    show_table(table[~table.index.str.match(r"data\.|method$|preset$")].reset_index(names="key"))


_TRAINING: dict[str, Callable[..., None]] = {
    "run": training.run_command,
    "skew": training.skew_command,
    "sweep": training.sweep_command,
    "audit": training.audit_command,
    "tune": training.tune_command,
    "over-time": training.over_time_command,
}
_COMMANDS: dict[str, Callable[..., None]] = {
    **_TRAINING,
    "report": results.report_command,
    "retrain": results.retrain_command,
    "recommend": results.recommend_command,
    "forget": results.forget_command,
    "unlearn": training.unlearn_command,
    "bench": bench_command,
    "data": data_command,
    "export": export_command,
    "methods": methods_command,
}
for _name, _command in _COMMANDS.items():
    _summary = str(_command.__doc__).partition(". ")[0].rstrip(".") + "."  # Typer would cut it off at the line's end
    app.command(_name, short_help=_summary)(exit_on_signal()(_command))


def _refuse_foreign_options(words: list[str]) -> None:
    if words and words[0] in _TRAINING and not {"-h", "--help"} & {*words}:
        from fedjax_rec.config.vocabulary import our_key

        for option in (word.partition("=")[0] for word in words if word.startswith("--")):
            if ours := our_key(option):
                raise InputError(f"No such option: {option}. {ours} A key is set with --set KEY=VALUE.")


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many small objects, and little garbage
    atexit.register(gc.freeze)  # or the exit would search them all
    execute(sys.argv[1:])


def execute(words: list[str]) -> None:
    """Run a command, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an encoding may lack ε, or a letter of an id
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for package.module:Class. As the last, it hides nothing that is installed
    logging.basicConfig(format="%(message)s")
    try:
        _refuse_foreign_options(words)
        app(words, prog_name="fedjax-rec")
    except InputError as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(2)
