"""What makes two runs the same run: their keys, the user's own code, and the data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedjax_rec.key import Key

from .migrations import completed, short_label


@dataclass(frozen=True)
class Identity:
    """`code` is what `storage.code.describe` gives. Where it is empty or `data` is None, that part is unknown."""

    keys: Mapping[str, Any]
    code: Mapping[str, Any] = field(default_factory=dict)
    data: str | None = None  # the fingerprint

    def difference(self, now: "Identity", declared: Mapping[str, Key], free: Collection[str] = ()) -> str | None:
        """Why `now` is not this stored run. The `free` keys may differ, as may those declared incidental."""
        stored = completed(self.keys, now.keys)
        asked = completed(now.keys, self.keys)
        for name in stored | asked:
            old = stored.get(name, "unset")
            new = asked.get(name, "unset")
            key = declared.get(name)
            # A release may add a key, or stop giving one to a method. Then it has its default on the other side.
            unchanged = key and not key.optional and stored.get(name, key.default) == asked.get(name, key.default)
            same = old == new or ("digests" not in self.code and old == short_label(new))
            if not (same or unchanged or name in free or (key and key.incidental)):
                return f"it has {name}={old}, not {new}"
        for name, subject in (("class", "method is"), ("probes", "probes are")):
            if self.code and now.code and (old := self.code[name]) != (new := now.code[name]):
                return f"its {subject} {old or 'none of your own'}, not {new or 'none of your own'}"
        # Another Python compiles the same source to other instructions.
        if "digests" in self.code and self.code["python"] == now.code.get("python"):
            for kind in ("digests", "contents"):  # format 2 has only the first
                old = self.code.get(kind)
                new = now.code.get(kind)
                if old is None or new is None:
                    continue
                if changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
                    return f"the code of {', '.join(changed)} has changed"
        if self.data and now.data and self.data != now.data:
            return f"its data has fingerprint {self.data}, not {now.data}"
        return None
