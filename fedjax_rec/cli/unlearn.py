"""The `unlearn` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedjax_rec.errors import InputError
from fedjax_rec.vertical import erase, store
from fedjax_rec.vertical.comparison import unlearn

from . import options
from .output import say, show_report
from .startup import start_jax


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
) -> None:
    """Compare the ways to erase a party from a vertical federation, or erase one from a saved run."""
    start_jax(None, {"devices": 1}, None)
    if out and leaving and (out / store.VERTICAL.record).exists():
        if config or label or party or pairs or seeds is not None:
            raise InputError(
                f"The run in {out} has its own keys. It takes --erase, --strategy, --optimizer and --data."
            )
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
    keys |= {"data.label": label} if label else {}
    if "party" in keys:
        raise InputError("Unknown key 'party'. Name the party that leaves with --erase.")
    report = unlearn(config=config, party=leaving, seeds=1 if seeds is None else seeds, out=out, **keys)
    show_report(report, out)
