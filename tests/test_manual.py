"""The code in the README, the manual and the docstrings runs."""

import doctest
import inspect
import re
import runpy
import shlex
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import command

import fedjax_rec as fr
from fedjax_rec.config.config import Config
from fedjax_rec.data.sources import opening
from fedjax_rec.data.sources.synthetic import generate
from fedjax_rec.vertical.keys import KEYS as VERTICAL_KEYS

ROOT = Path(__file__).parents[1]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
PUBLIC = {name: x for module in REFERENCE["MODULES"] for name, x in REFERENCE["public"](module).items()}
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```" in page.read_text("utf-8")]
# These compile many programs at any size, so they run only as written.
LONG_PAGES = (
    "cohorts",
    "debugging",
    "extending",
    "features",
    "forgetting",
    "privacy",
    "sequences",
    "silos",
    "sweeps",
    "theory",
)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return list(map(textwrap.dedent, found))


def run_python(page):
    names = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


def run_page(page):
    lines = "".join(blocks(page, "sh")).splitlines() if page.stem != "paper" else []  # test_paper.py runs those
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("fedjax-rec ")):
        done = command(*words[1:])
        assert done.returncode == 0, (words, done.stderr)
    run_python(page)


@pytest.fixture
def folder(tmp_path, frame, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fr, "use_all_cores", lambda: None)  # the tests have called it
    frame.to_csv("ratings.csv", index=False)


@pytest.fixture
def tiny_runs(monkeypatch):
    """A tiny run has at most 200 users, 60 items and 2 rounds. A vertical one has 1,000 rows and 4 epochs."""
    monkeypatch.setattr(
        opening, "generate", lambda users, items, *rest: generate(min(users, 200), min(items, 60), *rest)
    )
    sized = Config.sized
    monkeypatch.setattr(Config, "sized", lambda x, data: sized(x, data).replace({"rounds": min(x["rounds"], 2)}))
    for key, value in {"data.rows": 1000, "epochs": 4}.items():
        monkeypatch.setitem(VERTICAL_KEYS, key, replace(VERTICAL_KEYS[key], default=value))


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem not in LONG_PAGES], ids=lambda page: page.stem)
def test_a_pages_code_runs_at_a_tiny_size(page, folder, tiny_runs):
    run_page(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_code_runs_as_written(page, folder):
    run_page(page)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example(name):
    thing = PUBLIC[name]
    assert ">>> " in thing.__doc__ or REFERENCE["usage"](thing)
    if not inspect.isclass(thing):
        assert all(re.search(rf"^ +\**{x}: ", thing.__doc__, re.MULTILINE) for x in inspect.signature(thing).parameters)


def test_the_reference_page_is_current():
    assert REFERENCE["PAGE"].read_text("utf-8") == REFERENCE["page"](), "Run python docs/make_reference.py"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_references_examples_run(folder):
    names = run_python(ROOT / "docs" / "reference.md")
    for thing in PUBLIC.values():
        examples = doctest.DocTestParser().get_examples(thing.__doc__)
        exec(REFERENCE["usage"](thing) or "".join(x.source for x in examples if not x.options), dict(names))
