"""`fr.export`."""

import os
from pathlib import Path

from fedjax_rec.data import NOTHING_HELD_OUT, Dataset
from fedjax_rec.data.writers import LAYOUTS
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.storage import Output


def export(data: Dataset, out: str | os.PathLike[str], layout: str = "ncf") -> list[Path]:
    """Write a split for another tool.

    Args:
        data: what `fr.load` returns.
        out: a new folder, whose name the files bear.
        layout: `ncf` or `recbole`.

    Returns:
        The files that were written.

    Examples:
        >>> fr.export(data, "exported", "recbole")
    """
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. {nearest(layout, LAYOUTS)}")
    if not isinstance(data, Dataset):
        raise InputError(f"fr.export takes what fr.load returns, not a {type(data).__name__}.")
    if not data.has_held_out:
        raise InputError(NOTHING_HELD_OUT)
    if layout == "recbole" and Path(out).resolve().name == "ml-100k":
        raise InputError(
            "RecBole reads its own copy of a data set that is called ml-100k. Give the folder another name."
        )
    files = {f"{Path(out).resolve().name}.{ending}": text for ending, text in LAYOUTS[layout](data).items()}
    with Output.locked(out) as output:
        output.check_unused()
        for name, text in files.items():
            output.write(name, text)
    return [Path(out, name) for name in files]
