"""A TOML file of keys, within limits that keep a hostile one from hanging the parser."""

import re
import tomllib
from itertools import accumulate
from pathlib import Path
from typing import Any

from fedjax_rec.data import reading
from fedjax_rec.errors import InputError

_MOST_CHARACTERS = 2**24
_MOST_LEVELS = 20
_MOST_DIGITS = 100
_TEXT_OR_COMMENT = r'''"""[\s\S]*?"""|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|#.*'''


def read_toml(path: Path) -> dict[str, Any]:
    with reading(path, " as TOML in UTF-8"), path.open(encoding="utf-8-sig") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} has more than {_MOST_CHARACTERS:,} characters, which is the limit for TOML.")
    _check_limits(path, re.sub(_TEXT_OR_COMMENT, "x", text))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has too long a number.") from error


def _check_limits(path: Path, structure: str) -> None:
    """`structure` is the file without its strings and comments."""
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", structure))
    if max(depths, default=0) > _MOST_LEVELS or re.search(rf"(?:\.[\w \t-]++){{{_MOST_LEVELS}}}", structure):
        raise InputError(f"{path} is nested more than {_MOST_LEVELS} deep, which is the limit for TOML.")
    if re.search(rf"\b\d\w{{{_MOST_DIGITS}}}", structure):
        raise InputError(f"{path} has a number of more than {_MOST_DIGITS} digits, which is the limit for TOML.")
