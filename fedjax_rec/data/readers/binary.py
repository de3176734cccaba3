"""What a file that is not text is, by its first bytes."""

import re

_EXPORT = "Save its rows as CSV or Parquet"
_UNPACK = "Unpack it first"
# A pattern of the first bytes, what the file then is, and what to do.
_SIGNATURES = [
    (rb"PK\x03\x04", "a zip archive", "It is read if its name ends in .zip, .npz or .xlsx, whichever it is"),
    (rb"\x1f\x8b", "a gzip archive", "It is read if its name ends in .gz"),
    (rb"PAR1", "a Parquet file", "It is read if its name ends in .parquet"),
    (rb"MATLAB \d", "a MATLAB file", "It is read if its name ends in .mat"),
    (rb"BZh\d1AY", "a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ", "an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a Python pickle", f"A pickle can run code, so it is never opened. {_EXPORT}"),
    (rb"\x93NUMPY", "a NumPy array", "Pass it to fr.load as a DataFrame or a sparse matrix"),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"ARROW1|FEA1", "an Arrow (Feather) file", _EXPORT),
    (rb"SQLite format", "an SQLite database", _EXPORT),
    (rb"RD[AX]\d\n|X\n\0\0\0", "an R data file", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "an old Excel or Office file", "Save it as .xlsx or CSV"),
    (rb"%PDF", "a PDF document", _EXPORT),
    (rb"\x89PNG", "a PNG image", _EXPORT),
    (rb"\xff\xd8\xff", "a JPEG image", _EXPORT),
]
SIGNATURE_BYTES = 512


def binary_kind(start: bytes) -> tuple[str, str] | None:
    """What a file that begins so is, and what to do with it."""
    return next(((kind, advice) for pattern, kind, advice in _SIGNATURES if re.match(pattern, start, re.DOTALL)), None)
