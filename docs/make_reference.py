"""A MkDocs hook that fills reference.md with every public name."""

import inspect

import fedjax_rec as fr
from fedjax_rec.aggregators import RULES
from fedjax_rec.attacks import ATTACKS

MODULES = fr, fr.methods, fr.models, fr.uploads, fr.aggregators, fr.attacks, fr.privacy, fr.theory, fr.vertical
MARK = "<!-- docs/make_reference.py writes the rest of this page -->"
# The engine makes these parts itself, from keys.
TRANSFORMS = {
    "Clip": {"privacy.clip": 1.0},
    "Damp": {"privacy.damping": 0.7},
    "Drop": {"network.dropout": 0.5},
    "Feedback": {"upload.feedback": True, "upload.top": 20},
    "LowRank": {"upload.rank": 4},
    "Noise": {"privacy.clip": 1.0, "privacy.epsilon": 100},
    "Quantise": {"upload.bits": 4},
    "RowClip": {"upload.row_clip": 0.01},
    "Top": {"upload.top": 20},
}
KEYS = (
    {getattr(fr.uploads, name): keys for name, keys in TRANSFORMS.items()}
    | {rule: {"server.rule": name} for name, rule in RULES.items()}
    | {attack: {"attack.name": name} for name, attack in ATTACKS.items()}
)
# Of these classes, the members that users call.
MEMBERS = {
    fr.Dataset: ["fingerprint", "touched", "ages", "summary"],
    fr.Key: [],
    fr.State: [],
    fr.Simulator: ["init", "round", "scores", "evaluate", "private"],
}


def public(module):
    found = {name: getattr(module, name) for name in module.__all__}
    return {f"{module.__name__.replace('fedjax_rec', 'fr')}.{name}": x for name, x in found.items() if callable(x)}


def usage(thing):
    """An example for a built-in method or part, which is chosen by keys and not called."""
    if thing in fr.methods.METHODS.values():
        return f'sim = fr.build("{thing.name}", data)'
    return f'sim = fr.build("fedmf", data, {KEYS[thing]})'.replace("'", '"') if thing in KEYS else None


def entry(name, thing):
    example, inherited = usage(thing), thing in (fr.uploads.UploadTransform, fr.aggregators.Aggregator)
    options = {"heading": name, "toc_label": name.rpartition(".")[2], "inherited_members": inherited}
    if example or thing in MEMBERS:
        options["members"] = MEMBERS.get(thing, [])
    lines = [f"::: {thing.__module__}.{thing.__qualname__}", "    options:"]
    lines += [f"      {option}: {value}" for option, value in options.items()]
    if inspect.isclass(thing) and (keys := vars(thing).get("keys")) and isinstance(keys, dict):
        lines += ["", "| Key | Meaning | Default |", "|---|---|---|"]
        lines += [f"| `{x}` | {key.meaning.replace('|', '∣')} | `{key.default}` |" for x, key in keys.items()]
    return "\n".join([*lines, "", *(["```python", example, "```", ""] if example else [])])


def on_page_markdown(markdown, **_):
    if MARK not in markdown:
        return markdown
    parts = []
    for module in MODULES:
        parts.append(f"## `{module.__name__.replace('fedjax_rec', 'fr')}`\n")
        parts += [entry(*item) for item in sorted(public(module).items(), key=lambda item: inspect.isclass(item[1]))]
    return markdown.replace(MARK, "\n".join(parts))
