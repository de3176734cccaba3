"""The `fedjax-rec` command."""

import gc
import io
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from fedjax_rec import __version__
from fedjax_rec.cli import options
from fedjax_rec.cli.bench import bench_command
from fedjax_rec.cli.output import say, show_report, show_result, show_table
from fedjax_rec.cli.startup import start_jax
from fedjax_rec.cli.unlearn import unlearn_command
from fedjax_rec.errors import InputError
from fedjax_rec.methods import METHODS
from fedjax_rec.runs.export import export
from fedjax_rec.runs.interrupts import Interrupted
from fedjax_rec.runs.load_run import load_run
from fedjax_rec.runs.prepare import load
from fedjax_rec.runs.result import PROTOCOLS, Result
from fedjax_rec.runs.run import run
from fedjax_rec.studies.audit import audit
from fedjax_rec.studies.skew import skew
from fedjax_rec.studies.sweep.sweep import sweep
from fedjax_rec.studies.sweep.table import SweepTable

app = typer.Typer(
    help="Simulate federated recommendation, a whole round as one compiled function.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedjax-rec {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _single_run(name: str, summary: str, action: Callable[..., Result]) -> None:
    """Add a command that takes the options of one run. `action` runs it and shows it."""

    @app.command(name, help=f"{summary} Exits 1 if it diverges.")
    def command(
        config: options.ConfigFile = None,
        method: options.MethodName = None,
        data: options.Data = None,
        preset: options.Preset = None,
        protocol: options.Protocol = None,
        rounds: options.Rounds = None,
        seed: options.Seed = None,
        pairs: options.Set = None,
        out: options.Out = None,
        resume: options.Resume = False,
        hosts: options.Hosts = None,
    ) -> None:
        keys = options.given_keys(
            pairs, method=method, data=data, preset=preset, protocol=protocol, rounds=rounds, seed=seed
        )
        start_jax(config, keys, hosts)
        try:
            result = action(config=config, out=out, resume=resume, **keys)
        except Interrupted as stop:
            say(stop, stderr=True)
            raise typer.Exit(128 + stop.number) from None
        raise typer.Exit(int(result.status != "ok"))


def _run(**arguments: Any) -> Result:
    result = run(**arguments)
    show_result(result, arguments["out"])
    return result


def _skew(**arguments: Any) -> Result:
    report = skew(**arguments)
    show_result(report.result, arguments["out"], report.verdict())
    return report.result


_single_run("run", "Train one method and test its best round.", _run)
_single_run("skew", "Train with skew and gamma measured, and say whether the contraction held.", _skew)


def _grid_of_runs(name: str, summary: str, action: Callable[..., SweepTable]) -> None:
    """Add a command that takes the options of a sweep. `action` runs it and shows it."""

    @app.command(name, help=f"{summary} Exits 1 if every run diverges.")
    def command(
        config: options.ConfigFile = None,
        method: options.MethodName = None,
        data: options.Data = None,
        preset: options.Preset = None,
        protocol: options.Protocol = None,
        rounds: options.Rounds = None,
        seed: options.Seed = None,
        pairs: options.Set = None,
        grid: Annotated[list[str] | None, typer.Option(metavar="KEY=V1,V2", help="An axis; may be repeated.")] = None,
        seeds: Annotated[int, typer.Option(metavar="N", help="Seeds for each setting, from --seed on.")] = 1,
        out: options.Out = None,
        resume: options.Resume = False,
        together: Annotated[int, typer.Option(metavar="N", help="Runs to vmap together; 0 chooses.")] = 0,
        hosts: options.Hosts = None,
    ) -> None:
        keys = options.given_keys(
            pairs, method=method, data=data, preset=preset, protocol=protocol, rounds=rounds, seed=seed
        )
        axes = options.grid_axes(grid, keys)
        start_jax(config, keys, hosts)
        table = action(config=config, grid=axes, seeds=seeds, out=out, resume=resume, together=together, **keys)
        raise typer.Exit(int((table["status"] != "ok").all()))


def _sweep(**arguments: Any) -> SweepTable:
    table = sweep(**arguments)
    show_report(*table._as_text(), arguments["out"])
    return table


def _audit(**arguments: Any) -> SweepTable:
    report = audit(**arguments)
    show_report(*report._as_text(), arguments["out"])
    return report.runs


_grid_of_runs("sweep", "Run a grid of settings with several seeds.", _sweep)
_grid_of_runs("audit", "Train, and infer clients' histories from what the server would see.", _audit)


app.command("unlearn")(unlearn_command)
app.command("bench")(bench_command)


@app.command("data")
def data_command(
    source: Annotated[str, typer.Argument(metavar="NAME|PATH")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts and the fingerprint as JSON.")] = False,
    pairs: options.Set = None,
) -> None:
    """Read and split a data set, and say what was found."""
    data = load(source, options.assignments(pairs, "--set"))
    if as_json:
        print(json.dumps(data.summary()))
        return
    sizes = data.train.sizes
    facts = {name: f"{value:,}" if isinstance(value, int) else value for name, value in data.summary().items()}
    facts["training items a user"] = f"{sizes.min():,} to {sizes.max():,}, mean {sizes.mean():.1f}"
    show_table(pd.DataFrame(facts.items(), columns=["data", source]))
    for note in data.notes:
        say(note)


@app.command("export")
def export_command(
    source: Annotated[str, typer.Argument(metavar="NAME|PATH")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder; the files bear its name.")],
    layout: Annotated[str, typer.Option(metavar="ncf|recbole")] = "ncf",
    pairs: options.Set = None,
) -> None:
    """Write a data set's split for another tool."""
    for file in export(load(source, options.assignments(pairs, "--set")), out, layout):
        say(file)


@app.command("recommend")
def recommend_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a finished run.")],
    user: Annotated[str, typer.Option(metavar="ID", help="As in the data.")],
    k: Annotated[int, typer.Option("-k", help="How many items.")] = 10,
) -> None:
    """List the best items that a user has never touched, by the run's best round."""
    start_jax(None, {}, None)
    result = load_run(folder)
    best = result.recommend(user, k)
    show_table(best.assign(score=best["score"].map("{:.4f}".format)))
    say(f"For user {user}, by {result.config['method']} at round {result.best_round}.")
    if result.config["protocol"] != "strict":
        say(PROTOCOLS[result.config["protocol"]])


@app.command("methods")
def methods_command() -> None:
    """List the methods."""
    rows = [(name, ", ".join(sorted(method.presets)), method.source) for name, method in METHODS.items()]
    show_table(pd.DataFrame(rows, columns=["method", "presets", "source"]))


def main() -> None:
    gc.freeze()  # or each collection, and the exit, would search all that was imported
    execute(sys.argv[1:])


def execute(words: list[str]) -> None:
    """Run a command, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an encoding may lack ε, or a letter of an id
    logging.basicConfig(format="%(message)s")  # or orbax's first message would choose the format
    try:
        app(words, prog_name="fedjax-rec")
    except InputError as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(2)
