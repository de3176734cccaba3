"""Each paper's script runs at a tiny size, fills in its page, and resumes."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "benchmarks" / "papers"
PAPERS = ["fedrecgel", "pfedclr", "fedapm", "feddecomp", "unlearning"]


def tables(page):
    return dict(re.findall(r"<!-- (\w+) -->\n(.*?)<!-- end -->", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 1.1, 0.9], "holds"), ([-1, -1.1, -0.9], "fails"), ([3, 0.1, 0.2], "not shown")]
)
def test_a_verdict_follows_the_whole_interval(values, expected):
    verdict = runpy.run_path(str(SCRIPTS / "page.py"))["verdict"]
    assert verdict(values, above=0, below=float("inf")) == expected
    assert verdict([-x for x in values], above=-float("inf"), below=0) == expected


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda script: script.stem)
def test_a_script_uses_public_names_only(script):
    assert set(re.findall(r".*fedjax_rec.*", script.read_text("utf-8"))) <= {"import fedjax_rec as fr"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("paper", PAPERS)
def test_a_quick_run_fills_every_table_and_a_second_run_trains_nothing(paper, tmp_path):
    manual = ROOT / "docs" / "papers" / f"{paper}.md"
    page = tmp_path / "quick" / f"{paper}.md"
    published = tables(manual)

    def run():
        words = [sys.executable, SCRIPTS / f"{paper}.py", "--quick", "--out", tmp_path]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        kept = [*tmp_path.rglob("runs/*/ranks.npz"), *page.with_suffix("").glob("*.csv")]
        return tables(page), {path: path.stat().st_mtime_ns for path in kept}

    measured, kept = run()
    assert kept and measured.keys() == published.keys()
    assert all(measured[name] != published[name] and "±" in measured[name] for name in measured)
    assert all((page.parent / name).exists() for name in re.findall(r"\]\(([\w-]+\.png)\)", page.read_text("utf-8")))
    assert run() == (measured, kept)
    assert tables(manual) == published
