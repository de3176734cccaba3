"""The `forget` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedjax_rec.config import imported
from fedjax_rec.errors import InputError
from fedjax_rec.runs.load_run import load_run
from fedjax_rec.studies.forgetting.forget import forget
from fedjax_rec.studies.forgetting.traces import audit_forgetting

from . import options
from .output import exit_on_signal, say, show_body, show_report
from .startup import start_jax


def forget_command(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a run. It is changed in place.")],
    users: Annotated[list[str], Option(metavar="A,B", help="Their ids; may be repeated. Quote one that has a comma.")],
    strategy: Annotated[
        str | None, Option(metavar="exact|warm", help="Default: exact. Warm is quicker, and leaves traces.")
    ] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="Of warm. Default: a tenth of the run's.")] = None,
    audit: Annotated[bool, Option("--audit", help="Erase nothing, and measure what each strategy leaves.")] = False,
    method: options.MethodName = None,
    pairs: options.Set = None,
) -> None:
    """Erase users from a run, as if they had never taken part. Exits 1 if the new run diverges."""
    if audit and strategy:
        raise InputError("--audit tries both strategies, and erases nothing. Leave out --strategy.")
    ids = [user for text in users for user in options.listed_ids(text)]
    keys = {name: imported(name, x) for name, x in options.given_keys(pairs).items()}
    start_jax(None, keys, None)
    if audit:
        show_body(audit_forgetting(load_run(folder, method=method, config=keys), ids, rounds=rounds))
        say("Nothing was erased. To erase them, leave out --audit.")
        return
    with exit_on_signal():
        result = forget(folder, ids, strategy or "exact", rounds=rounds, method=method, config=keys)
    show_report(result, folder)
    raise typer.Exit(0 if result.status == "ok" else 1)
