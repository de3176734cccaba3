"""`fr.export`."""

import os
from pathlib import Path

from fedjax_rec.data.dataset import Dataset
from fedjax_rec.data.writers.layouts import LAYOUTS
from fedjax_rec.errors import InputError, nearest
from fedjax_rec.storage import folder


def export(data: Dataset, out: str | os.PathLike[str], layout: str = "ncf") -> list[Path]:
    """Write a split into the new folder `out`, in the layout `ncf` or `recbole`. The files bear the folder's name."""
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. {nearest(layout, LAYOUTS)}")
    if not isinstance(data, Dataset):
        raise InputError(f"fr.export takes what fr.load returns, not a {type(data).__name__}.")
    path = Path(out)
    folder.check_unused(path)
    files = {path / f"{path.resolve().name}.{ending}": text for ending, text in LAYOUTS[layout](data).items()}
    with folder.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            folder.write_whole(file, text)
    return list(files)
