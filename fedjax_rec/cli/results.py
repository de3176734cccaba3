"""The commands that take finished runs: `report`, `retrain`, `recommend` and `forget`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedjax_rec.errors import InputError

from . import options
from .output import finish, say, show_report, show_table

if TYPE_CHECKING:
    from fedjax_rec.storage import Output


def _new_file(path: Path | None) -> "Output":
    from fedjax_rec.storage import Output

    if path and (path.exists() or path.is_symlink()):
        raise InputError(f"{path} already exists, and nothing is ever overwritten. Name a new file.")
    return Output(path and path.parent)


def _ratings(pairs: list[str]) -> dict[str, str]:
    """From ITEM=RATING. An item that comes again has its last rating and its last place."""
    from fedjax_rec.runs.results.recommending import latest_of

    split = [pair.rsplit("=", 1) for pair in pairs]
    ratings = dict(split)
    return {item: ratings[item] for item in latest_of(item for item, _ in split)}


def report_command(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The --out of runs, sweeps and tunings.")],
    format: Annotated[str, Option(metavar="markdown|csv|latex", help="How the table is printed.")] = "markdown",
    metrics: Annotated[str | None, Option(metavar="A,B", help="Default: the first four, such as HR and NDCG.")] = None,
    digits: Annotated[int, Option(metavar="N", help="After the point.")] = 4,
    best: Annotated[bool, Option("--best", help="Show only each method's best grid point on validation.")] = False,
    spread: Annotated[str, Option(metavar="ci|sd|none", help="What ± means: a 95% interval, or the deviation.")] = "ci",
    figure: Annotated[Path | None, Option(metavar="FILE", help="A new .png, .pdf or .svg for the curves.")] = None,
    against: Annotated[str, Option(metavar="rounds|seconds|bytes", help="The figure's horizontal axis.")] = "rounds",
    name: Annotated[list[str] | None, Option(metavar="DATA=TITLE", help="A data set's title; may be repeated.")] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="`activity`, or a feature of the users: a column for each group.")
    ] = None,
) -> None:
    """Print one table of methods by data sets, and draw their curves."""
    from fedjax_rec.studies.report import report

    if not all("=" in pair for pair in name or ()):
        raise InputError("--name takes DATA=TITLE, such as ml-100k=MovieLens.")
    names = dict(pair.split("=", 1) for pair in name or ())
    table = report(*folders, metrics=metrics, digits=digits, best=best, spread=spread, names=names, by=by)
    output = _new_file(figure)
    text = table.text(format)
    if figure:
        if figure.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise InputError(f"--figure takes a .png, .pdf or .svg file, not {figure.name}.")
        output.plot(figure.name, lambda: table.plot(against, metrics and metrics.split(",")[0]))
    for line in text.splitlines():
        say(line)


def retrain_command(
    folder: options.RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the new run.")],
    method: options.MethodName = None,
    pairs: options.Set = None,
    events: options.Events = None,
) -> None:
    """Train a run again on all its data, with what validation chose. Exits 1 if it diverges."""
    from fedjax_rec.runs.retrain import retrain

    keys = options.imported_keys(pairs)
    options.start_jax(keys)
    with options.tracked(events):
        result = retrain(folder, out=out, method=method, config=keys)
    finish(result, out, result.status == "ok")


def recommend_command(
    folder: options.RunFolder,
    user: Annotated[str | None, Option(metavar="ID", help="A user of the data.")] = None,
    everyone: Annotated[bool, Option("--all", help="Every user of the data.")] = False,
    items: Annotated[
        str | None, Option(metavar="A,B,C", help="The items of someone new, the oldest first; on ratings as A=4,B=2.")
    ] = None,
    k: Annotated[int, Option("-k", help="How many items.")] = 10,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new .csv, .xlsx, .parquet or .jsonl file.")] = None,
    method: options.MethodName = None,
    pairs: options.Set = None,
) -> None:
    """List the best items that a user has never touched, from their whole history."""
    from fedjax_rec.reports.list_files import guard_note, write_lists
    from fedjax_rec.runs.load_run import load_run
    from fedjax_rec.runs.results.result import PROTOCOLS

    if (user is not None) + everyone + (items is not None) != 1 or (everyone and not out):
        raise InputError("Give one of --user ID, --items A,B,C, and --all --out FILE.")
    output = _new_file(out)
    options.start_jax({})
    result = load_run(folder, method=method, config=options.imported_keys(pairs))
    own: Any = None if items is None else options.listed_ids(items)
    if own and result.data.ratings is not None and all("=" in x for x in own):
        own = _ratings(own)
    best = result.recommend(user, k, items=own)
    if out:
        output.write(out.name, partial(write_lists, best, out.name))
    else:
        show_table(best.assign(score=best["score"].map("{:.4f}".format)))
    whom = "every user" if everyone else "someone new" if user is None else f"user {user}"
    say(
        f"For {whom}, by {result.config['method']} at round {result.best_round}." + (f" Saved in {out}." if out else "")
    )
    if out and (note := guard_note(best, out.name)):
        say(note)
    if result.config["protocol"] != "strict":
        say(PROTOCOLS[result.config["protocol"]])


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
    events: options.Events = None,
) -> None:
    """Erase users from a run, as if they had never taken part. Exits 1 if the new run diverges."""
    from fedjax_rec.runs.load_run import load_run
    from fedjax_rec.studies.forgetting.forget import forget
    from fedjax_rec.studies.forgetting.traces import audit_forgetting

    if audit and strategy:
        raise InputError("--audit tries both strategies, and erases nothing. Leave out --strategy.")
    ids = [user for text in users for user in options.listed_ids(text)]
    keys = options.imported_keys(pairs)
    options.start_jax(keys)
    if audit:
        show_report(audit_forgetting(load_run(folder, method=method, config=keys), ids, rounds=rounds))
        say("Nothing was erased. To erase them, leave out --audit.")
        return
    with options.tracked(events):
        result = forget(folder, ids, strategy or "exact", rounds=rounds, method=method, config=keys)
    finish(result, folder, result.status == "ok")
