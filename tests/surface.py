"""The public names with their arguments, and the commands with their flags."""

import inspect

import typer

import fedjax_rec as fr
from fedjax_rec.cli.main import app

MADE_BY_US = (fr.Client, fr.Result, fr.Simulator, fr.vertical.Federation, fr.theory.View)  # users call no constructor


def arguments(value):
    if not callable(value) or value in MADE_BY_US or value is fr.InputError:
        return []
    return [f"{p.name} {p.kind.name}" for p in inspect.signature(value).parameters.values()]


def surface():
    names = {}
    for module in (fr, fr.methods, fr.models, fr.privacy, fr.theory, fr.vertical):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names[path] = arguments(value)
            for owner in value.__mro__[::-1] if inspect.isclass(value) else ():
                if owner.__module__.startswith("fedjax_rec"):
                    members = {*vars(owner), *vars(owner).get("__annotations__", ())} - {"create"}
                    for member in sorted(x for x in members if not x.startswith("_")):
                        names[f"{path}.{member}"] = arguments(getattr(value, member, None))
    commands = typer.main.get_command(app).commands
    return {"names": names, "flags": {name: [x for p in c.params for x in p.opts] for name, c in commands.items()}}
