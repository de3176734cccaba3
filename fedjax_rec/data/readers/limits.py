"""How large an input may be. MovieLens 32M has 32 million rows in 0.9 GB."""

from fedjax_rec.errors import InputError

LIMITS = {"rows": 100_000_000, "characters in a line": 2**24, "bytes when unpacked": 4 * 10**9}


def check_limit(name: object, what: str, count: int) -> None:
    if count > LIMITS[what]:
        raise InputError(f"{name} has more than {LIMITS[what]:,} {what}, which is the limit.")
