"""What the papers' scripts share: their options, their stored runs, and the page that they fill in.

A page is prose with slots. A table goes between `<!-- its name -->` and `<!-- end -->`.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import fedjax_rec as fr

PAGES = Path(__file__).parents[2] / "docs" / "papers"
TITLES = {
    "ml-100k": "ML-100K",
    "ml-1m-order-only": "ML-1M",
    "filmtrust": "FilmTrust",
    "lastfm-2k": "Last.fm",
    "amazon-video": "Amazon Video",
}
TINY = {"data.clients": 60, "data.items": 120}


def mean_and_margin(values):
    """The mean over seeds, and the half-width of Student's 95% interval."""
    x = np.asarray(values, float)
    return x.mean(), stats.t.ppf(0.975, len(x) - 1) * x.std(ddof=1) / np.sqrt(len(x))


def cell(values, form=".3f"):
    mean, margin = mean_and_margin(values)
    if np.isnan(mean):
        return "diverged"
    return f"{mean:{form}} ± {margin:{form.removeprefix('+')}}"


def verdict(values, above, below):
    """A claim holds if its whole interval lies between the bounds, and fails if none of it does."""
    mean, margin = mean_and_margin(values)
    if above < mean - margin and mean + margin < below:
        return "holds"
    return "fails" if mean + margin < above or below < mean - margin else "not shown"


def by_seed(runs, rows, column):
    """One column of a sweep, with a column for each seed. `.loc` then gives values that are paired by seed."""
    return pd.DataFrame(runs).pivot(index=rows, columns="seed", values=column)


def lead(runs, key, value, metric):
    """By seed: the metric at one value of the key, minus the metric at the other value that validated best."""
    rival = runs[runs[key] != value].groupby(key)["validation"].mean().idxmax()
    scores = by_seed(runs, key, metric)
    return scores.loc[value] - scores.loc[rival]


def rounds_to_converge(runs, metric):
    """By name and seed: the first round that validates at 95% of the score that every one of these runs reaches."""
    curves = runs.histories()
    column = f"val_{metric}"
    target = 0.95 * curves.groupby(["name", "seed"])[column].max().min()
    return curves[curves[column] >= target].groupby(["name", "seed"])["round"].min().unstack()


class Page:
    def __init__(self, script, description, seeds=3):
        name = Path(script).stem
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--quick", action="store_true", help="a trial on tiny data, whose page goes to --out")
        parser.add_argument("--out", type=Path, default="runs/papers", help="where the runs are kept, to resume")
        parser.add_argument("--seeds", type=int, default=seeds, choices=range(2, 101), metavar="N")
        options = parser.parse_args()
        self.quick = options.quick
        self.seeds = 2 if self.quick else options.seeds
        self.out = options.out / "quick" if self.quick else options.out
        self.runs = self.out / name
        self.runs.mkdir(parents=True, exist_ok=True)
        self.path = (self.out if self.quick else PAGES) / f"{name}.md"
        self._text = (PAGES / f"{name}.md").read_text("utf-8")
        self._claims = []
        fr.use_all_cores()

    def either(self, full, quick):
        return quick if self.quick else full

    def load(self, name, keys=None):
        return fr.load("synthetic", TINY | (keys or {})) if self.quick else fr.load(name, keys)

    def titles(self, *names):
        """For the `names` of a plot."""
        return {} if self.quick else {name: TITLES[name] for name in names}

    def rounds(self, count):
        return {"rounds": 2, "eval.every": 1} if self.quick else {"rounds": count}

    def sweep(self, name, data, config, **options):
        return fr.sweep(data=data, config=config, seeds=self.seeds, out=self.runs / name, resume=True, **options)

    def kept(self, name, measure):
        """The tables `measure(seed)` as one, with a `seed` column. Each is measured once, and then read."""
        tables = []
        for seed in range(self.seeds):
            path = self.runs / f"{name}-{seed}.csv"
            if not path.exists():
                unfinished = path.with_suffix(".part")
                measure(seed).to_csv(unfinished, index=False)
                unfinished.replace(path)
            tables.append(pd.read_csv(path).assign(seed=seed))
        return pd.concat(tables, ignore_index=True)

    def picture(self, name):
        """The path of one of the page's figures."""
        return self.path.with_name(f"{self.path.stem}-{name}.png")

    def table(self, name, header, rows):
        lines = ["| " + " | ".join(map(str, row)) + " |\n" for row in (header, ["---"] * len(header), *rows)]
        slot = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
        self._text, found = re.subn(slot, lambda x: f"{x[1]}\n{''.join(lines)}\n{x[2]}", self._text, flags=re.DOTALL)
        if found != 1:
            raise SystemExit(f"{self.path.name} needs one slot for the table {name!r}.")

    def claim(self, claim, measure, cases, form="+.3f", above=-np.inf, below=np.inf):
        """Rows of the table of claims. `cases` has the measure's values over the seeds, by a name."""
        for number, (case, values) in enumerate(cases.items()):
            words = ["", ""] if number else [claim, measure]
            self._claims.append([*words, case, cell(values, form), verdict(values, above, below)])

    def write(self):
        self.table("claims", ["The paper's claim", "Our measure", "Case", "Value", "Verdict"], self._claims)
        self.path.write_text(self._text, "utf-8")
        print(f"Wrote {self.path}")
