"""The commands that train: `run`, `skew`, `sweep`, `audit`, `tune`, `over-time` and `unlearn`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedjax_rec.errors import InputError

from . import options
from .output import finish, say

Arguments = dict[str, Any]
Grid = Annotated[list[str] | None, Option(metavar="KEY=V1,V2", help="An axis; may be repeated.")]
Seeds = Annotated[int, Option(metavar="N", help="Seeds for each setting, from --seed on.")]
Together = Annotated[int, Option(metavar="N", help="Runs to vmap together; 0 chooses.")]
Workers = Annotated[int, Option(metavar="N", help="Processes that share the runs; with --scheduler, runs at once.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="A running Dask cluster, which trains the runs.")]


def _common(
    config: options.ConfigFile = None,
    method: options.MethodName = None,
    data: Annotated[
        str | None, Option(metavar="NAME|PATH", help="A named data set, a file or a folder. Default: synthetic.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="The method's set of values, such as paper. Default: tuned.")
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="strict|published", help="Default: strict. Published leaks the held-out items.")
    ] = None,
    rounds: Annotated[str | None, Option(metavar="N", help="Rounds of training. Default: the preset's.")] = None,
    seed: Annotated[str | None, Option(metavar="S", help="Default: 0. It does not change the split.")] = None,
    pairs: options.Set = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with what is in --out.")] = False,
    init: Annotated[
        str | None, Option(metavar="DIR", help="For run and skew: start from that run's parameters.")
    ] = None,
    hosts: Annotated[
        str | None,
        Option(
            metavar="slurm|HOST:PORT,COUNT,INDEX",
            help="Join several processes: the first's address, their number, this one's.",
        ),
    ] = None,
) -> tuple[Arguments, Arguments]:
    """The arguments of the Python call, and the keys."""
    keys = options.given_keys(
        pairs, method=method, data=data, preset=preset, protocol=protocol, rounds=rounds, seed=seed, init=init
    )
    options.start_jax(keys, config, hosts)
    return {"config": config, "out": out, "resume": resume}, keys


def with_common_options(action: Callable[..., None]) -> Callable[..., None]:
    """A command with the common options, and those that `action` has after its first two."""
    common = inspect.signature(_common).parameters
    own = list(inspect.signature(action).parameters.values())[2:]
    events = inspect.Parameter(
        "events", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=options.Events
    )

    def command(**given: Any) -> None:
        call, keys = _common(**{name: given.pop(name) for name in common})
        with options.tracked(given.pop("events")):
            action(call, keys, **given)

    command.__signature__ = inspect.Signature([*common.values(), *own, events])  # type: ignore[attr-defined]
    command.__doc__ = action.__doc__
    return command


@with_common_options
def run_command(
    call: Arguments,
    keys: Arguments,
    dry_run: Annotated[bool, Option("--dry-run", help="Print every key that it would use, as TOML, and stop.")] = False,
) -> None:
    """Train one method and test its best round. Exits 1 if it diverges, or if its server never steps."""
    from fedjax_rec.runs.planning import gather_layers
    from fedjax_rec.runs.run import planned, run

    if dry_run:
        config = planned(gather_layers(None, None, call["config"], keys), call["out"] if call["resume"] else None)
        for line in config.to_toml().split("\n"):
            say(line)
        return
    result = run(**call, **keys)
    finish(result, call["out"], result.status == "ok")


@with_common_options
def skew_command(call: Arguments, keys: Arguments) -> None:
    """Train with skew and gamma measured, and say whether the contraction held. Exits 1 if it diverges."""
    from fedjax_rec.studies.skew import skew

    report = skew(**call, **keys)
    finish(report, call["out"], report.result.status == "ok")


@with_common_options
def tune_command(
    call: Arguments,
    keys: Arguments,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=LOW..HIGH", help="Also LOW..HIGH:log, or A,B,C. May be repeated. Default: the method's own."
        ),
    ] = None,
    trials: Annotated[int, Option(metavar="N", help="Trials in all, the resumed ones included.")] = 20,
    seeds: Annotated[int, Option(metavar="N", help="Seeds, from --seed on, on which the winner is tested.")] = 3,
    workers: Workers = 0,
    scheduler: Scheduler = None,
) -> None:
    """Search for the keys that validate best, and test only the winner."""
    from fedjax_rec.studies.tune.tune import tune

    axes = options.axes(space, keys, "--space")
    tuning = tune(**call, space=axes or None, trials=trials, seeds=seeds, workers=workers, scheduler=scheduler, **keys)
    finish(tuning, call["out"], "ok" in tuning.results["status"].values)


@with_common_options
def sweep_command(
    call: Arguments,
    keys: Arguments,
    grid: Grid = None,
    seeds: Seeds = 1,
    together: Together = 0,
    workers: Workers = 0,
    scheduler: Scheduler = None,
) -> None:
    """Run a grid of settings with several seeds. Exits 1 if every run diverges."""
    from fedjax_rec.studies.sweep.sweep import sweep

    table = sweep(
        **call,
        grid=options.grid_axes(grid, keys),
        seeds=seeds,
        together=together,
        workers=workers,
        scheduler=scheduler,
        **keys,
    )
    finish(table, call["out"], "ok" in table["status"].values)


@with_common_options
def audit_command(
    call: Arguments,
    keys: Arguments,
    grid: Grid = None,
    seeds: Seeds = 1,
    together: Together = 0,
    workers: Workers = 0,
    scheduler: Scheduler = None,
) -> None:
    """Train, and infer clients' histories from what the server would see. Exits 1 if every run diverges."""
    from fedjax_rec.studies.audit import audit

    report = audit(
        **call,
        grid=options.grid_axes(grid, keys),
        seeds=seeds,
        together=together,
        workers=workers,
        scheduler=scheduler,
        **keys,
    )
    finish(report, call["out"], "ok" in report.runs["status"].values)


@with_common_options
def over_time_command(
    call: Arguments,
    keys: Arguments,
    blocks: Annotated[
        str, Option(metavar="N|T1,T2", help="How many blocks, or the moment at which each begins.")
    ] = "5",
    more_rounds: Annotated[
        int | None, Option(metavar="N", help="Rounds of going on from the last block. Default: a quarter.")
    ] = None,
) -> None:
    """Test each block of time after training afresh, going on, or never retraining."""
    from fedjax_rec.studies.over_time.over_time import over_time

    table = over_time(**call, blocks=blocks.split(",") if "," in blocks else blocks, more_rounds=more_rounds, **keys)
    finish(table, call["out"], "ok" in table["status"].values)


def unlearn_command(
    config: options.ConfigFile = None,
    data: Annotated[str | None, Option(metavar="PATH", help="A CSV file or ML-100K. Default: synthetic.")] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="A CSV file's label.")] = None,
    party: Annotated[
        list[str] | None, Option(metavar="NAME=COLUMN,COLUMN", help="Repeat it; the first holds the labels.")
    ] = None,
    leaving: Annotated[str | None, Option("--erase", metavar="NAME", help="Default: the last party.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Default: 1.")] = None,
    pairs: options.Set = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder; or a run's, to erase a party from.")] = None,
    strategy: Annotated[str | None, Option(metavar="scratch|rollback|warm", help="For a run's folder.")] = None,
    optimizer: Annotated[str | None, Option(metavar="sgd|adam|hybrid", help="For a run's folder.")] = None,
    events: options.Events = None,
) -> None:
    """Compare the ways to erase a party from a vertical federation, or erase one from a saved run."""
    from fedjax_rec.vertical import erase, store
    from fedjax_rec.vertical.comparison import unlearn

    options.start_jax({"devices": 1})
    if out and leaving and (out / store.VERTICAL.record).exists():
        if config or label or party or pairs or seeds is not None:
            raise InputError(
                f"The run in {out} has its own keys. It takes --erase, --strategy, --optimizer and --data."
            )
        with options.tracked(events):
            say(erase(out, leaving, strategy or "rollback", optimizer, data))
        say(f"Removed from {out}: the weights and optimiser state of {leaving}, and each checkpoint it influenced.")
        return
    if strategy or optimizer:
        raise InputError(
            "--strategy and --optimizer go with --erase and the --out of a saved run. The comparison tries all."
        )
    columns = options.assignments(party, "--party")
    if len(columns) < len(party or []):
        raise InputError("--party names a party twice. Give all its columns at once, between commas.")
    keys = options.given_keys(pairs, data=data) | {f"parties.{name}": own for name, own in columns.items()}
    if label:
        keys["data.label"] = label
    if "party" in keys:
        raise InputError("Unknown key 'party'. Name the party that leaves with --erase.")
    with options.tracked(events):
        report = unlearn(config=config, party=leaving, seeds=1 if seeds is None else seeds, out=out, **keys)
    finish(report, out)
