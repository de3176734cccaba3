"""The values that stored keys imply for keys which were added after them."""

from collections.abc import Collection, Mapping
from typing import Any

# Every configuration that a release has written has all these. One that a user has typed has a few.
_ALWAYS_WRITTEN = {
    *("method", "preset", "protocol", "rounds", "seed", "devices"),
    *("eval.every", "eval.k", "eval.select", "eval.users", "engine.classes", "engine.chunk_rows"),
}


def completed(keys: Mapping[str, Any], applicable: Collection[str]) -> dict[str, Any]:
    """`keys`, with what was implied if a release wrote them. Of a method's keys it adds only `applicable` ones."""
    implied: dict[str, Any] = {}
    if keys.keys() >= _ALWAYS_WRITTEN:
        if "prior.weight" in applicable and not any(key.startswith("prior.") for key in keys):
            implied["prior.weight"] = 0.0
        if keys.get("data.split") == "time":
            implied["data.minimums_count"] = "all"
    return implied | dict(keys)
