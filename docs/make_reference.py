"""Write reference.md from the public names' signatures and docstrings: python docs/make_reference.py"""

import inspect
import json
import re
import textwrap
from functools import cached_property
from pathlib import Path

import fedjax_rec as fr
from fedjax_rec.aggregators import RULES
from fedjax_rec.attacks import ATTACKS
from fedjax_rec.cohorts import COHORTS, SAMPLERS
from fedjax_rec.noise.mechanisms import MECHANISMS

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    fr,
    fr.methods,
    fr.tasks,
    fr.models,
    fr.uploads,
    fr.aggregators,
    fr.cohorts,
    fr.attacks,
    fr.privacy,
    fr.theory,
    fr.vertical,
)
MARK = "<!-- docs/make_reference.py writes the rest of this page -->\n"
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
    | {rule: {"cohort.rule": name} for name, rule in COHORTS.items()}
    | {sampler: {"client.sampler": name} for name, sampler in SAMPLERS.items()}
    | {attack: {"attack.name": name} for name, attack in ATTACKS.items()}
    | {x: {"privacy.mechanism": name, "privacy.clip": 1.0, "privacy.epsilon": 1} for name, x in MECHANISMS.items()}
)
NEEDS = {name: {"data.item_features": "synthetic"} for name in ("content", "fedfm", "ifedrec")}
NEEDS["fedrec"] = {"data.feedback": "ratings"}
# Of these classes, the members that users call.
MEMBERS = {
    fr.Dataset: ["fingerprint", "touched", "ages", "ratings_of", "new_items", "summary"],
    fr.Key: [],
    fr.Embeddings: [],
    fr.Parameter: [],
    fr.tasks.Decoys: [],
    fr.tasks.Implicit: [],
    fr.tasks.NextItem: [],
    fr.tasks.Ratings: [],
    fr.tasks.Star: [],
    fr.State: [],
    fr.uploads.Noise: ["pooled", "observed"],
    fr.Simulator: ["init", "round", "observe", "inspect", "scores", "evaluate", "private"],
}


def public(module):
    found = {name: getattr(module, name) for name in module.__all__}
    return {f"{module.__name__.replace('fedjax_rec', 'fr')}.{name}": x for name, x in found.items() if callable(x)}


def usage(thing):
    """An example for a built-in method or part, which is chosen by keys and not called."""
    if thing in fr.methods.METHODS.values():
        needs = {"data.follow": 0.5} if thing.task.ordered else NEEDS.get(thing.name)
        data = f'"synthetic", {json.dumps(needs)}' if needs else "data"
        return f'sim = fr.build("{thing.name}", {data})'
    return f'sim = fr.build("fedmf", data, {KEYS[thing]})'.replace("'", '"') if thing in KEYS else None


def signature(name, function):
    """Without the annotations, since the text gives each argument's shape."""
    words = []
    for x in inspect.signature(function).parameters.values():
        if x.kind == x.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if x.name not in ("self", "cls"):
            words.append(str(x.replace(annotation=x.empty)))
    return f"{name}({', '.join(words)})"


def prose(docstring):
    """A docstring's sections as Markdown."""
    text, *rest = re.split(r"^(Args|Attributes|Returns|Examples):\n", inspect.cleandoc(docstring), flags=re.MULTILINE)
    paragraphs = [text.strip()]
    for section, body in zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True):
        if section == "Examples":
            paragraphs.append(f"```pycon\n{body.strip()}\n```")
        elif section == "Returns":
            paragraphs.append(f"Returns: {body.strip()}")
        else:
            paragraphs.append(re.sub(r"^(\*{0,2}\w[\w, ]*): ", r"- `\1`: ", body.strip(), flags=re.MULTILINE))
    return paragraphs


def members(owner):
    """A line for each documented member. A base class that is not public lends its own."""
    names = MEMBERS.get(owner)
    bases = [base for base in owner.__mro__ if base is owner or base.__name__ == "Part"]
    found = {name: x for base in reversed(bases) for name, x in vars(base).items() if not name.startswith("_")}
    for name, member in found.items():
        member = getattr(owner, name) if isinstance(member, classmethod | staticmethod) else member
        is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_code and member.__doc__ and (name != "replace" if names is None else name in names):
            heading = signature(name, member) if callable(member) else name
            yield f"- `{heading}`: {' '.join(member.__doc__.split('Args:')[0].split())}" + arguments(member.__doc__)


def arguments(docstring):
    """A member's sections, as items within its own."""
    return "".join(f"\n\n{textwrap.indent(x, '    ')}" for x in prose(docstring)[1:]) + (
        "\n" if "Args:" in docstring else ""
    )


def entry(name, thing):
    example = usage(thing)
    is_class = inspect.isclass(thing)
    paragraphs = [f"### `{name}`", *([] if is_class else [f"`{signature(name, thing)}`"]), *prose(thing.__doc__)]
    if is_class and not example:
        paragraphs.append("\n".join(members(thing)))
    if is_class and (keys := vars(thing).get("keys")) and isinstance(keys, dict):
        paragraphs.append(f"Its own [keys](keys.md): {', '.join(f'`{key}`' for key in keys)}.")
    if example:
        paragraphs.append(f"```pycon\n>>> {example}\n```")
    return "\n\n".join(filter(None, paragraphs))


def page():
    parts = []
    for module in MODULES:
        parts.append(f"## `{module.__name__.replace('fedjax_rec', 'fr')}`")
        parts += [entry(*item) for item in sorted(public(module).items(), key=lambda item: inspect.isclass(item[1]))]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
