"""Write keys.md from the keys' declarations: python docs/make_keys.py"""

from collections import defaultdict
from pathlib import Path

from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.resolver import resolve
from fedjax_rec.data import keys as data
from fedjax_rec.methods import METHODS
from fedjax_rec.vertical import keys as vertical

PAGE = Path(__file__).with_name("keys.md")
MARK = "<!-- docs/make_keys.py writes the rest of this page -->\n"
SOURCES = {
    **dict.fromkeys(data.OF_SYNTHETIC | vertical.OF_SYNTHETIC, "`synthetic` only"),
    **dict.fromkeys(data.OF_TABLES | vertical.OF_TABLES, "files and DataFrames"),
    **dict.fromkeys(data.OF_FILES, "files"),
}
del SOURCES["data.clients"], SOURCES["data.encoding"]  # they apply to all


def shown(value):
    return "none" if value in ("", None) else f"`{value:g}`" if isinstance(value, float) else f"`{value}`"


def meaning(name, key):
    choices = f" ({', '.join(map(shown, key.choices))})" if key.choices else ""
    return key.meaning.replace("|", r"\|") + choices + (f"; for {SOURCES[name]}" if name in SOURCES else "")


def values_by_method(name, key, configs):
    """The commonest value comes last, and stands for the other methods if all of them take the key."""
    users = defaultdict(list)
    for method, config in configs.items():
        if name in config.values and name != "method":
            users[shown(config[name]) + (" †" if name in config.scaled else "")].append(method)
    groups = sorted(users.items(), key=lambda item: len(item[1]))
    if not groups:
        return "not set" if key.optional else shown(key.default)
    cells = [f"{value}: {', '.join(methods)}" for value, methods in groups]
    absent = [method for method, config in configs.items() if name not in config.values]
    if len(groups[-1][1]) > max(len(absent), 3):
        cells[-1] = groups[-1][0] + (": the others" if len(groups) > 1 else "")
        cells += [f"not set: {', '.join(absent)}"] if absent else []
    return "<br>".join(cells)


def page():
    presets = [{name: resolve([{"method": name, "preset": p}]) for name in METHODS} for p in ("tuned", "paper")]
    lines = ["", "## Keys of a run", "", "| Key | Meaning | Traced | At preset `tuned` | At preset `paper` |"]
    lines.append("|---|---|---|---|---|")
    sections = list(dict.fromkeys(name.rpartition(".")[0] for name in KEYS))
    for name, key in sorted(KEYS.items(), key=lambda item: sections.index(item[0].rpartition(".")[0])):
        values = " | ".join(values_by_method(name, key, configs) for configs in presets)
        lines.append(f"| `{name}` | {meaning(name, key)} | {'yes' if key.traced else ''} | {values} |")
    lines += ["", "## Keys of a vertical run", "", "| Key | Meaning | Default |", "|---|---|---|"]
    lines += [f"| `{name}` | {meaning(name, key)} | {shown(key.default)} |" for name, key in vertical.KEYS.items()]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
