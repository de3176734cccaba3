"""A test metric for each group of users, with a test of its gap to the others."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedjax_rec.evaluation.groups import Groups
from fedjax_rec.evaluation.metrics import CutOffs, Ranks
from fedjax_rec.reports.statistics import gap_test, holm, mean_and_margin


def group_table(runs: Sequence[Ranks], k: CutOffs, metric: str, groups: Groups) -> pd.DataFrame:
    """A user's value is their mean over the `runs`, which are the seeds of one setting."""
    rows = []
    for label, members in groups:
        by_run = (ranks.of_groups([members, ~members], k, metric) for ranks in runs)
        ours, theirs = (np.mean(values, axis=0) for values in zip(*by_run, strict=True))
        mean, margin = mean_and_margin(ours)
        rows.append({"group": label, "users": len(ours), metric: mean, f"{metric}_ci": margin} | gap_test(ours, theirs))
    table = pd.DataFrame(rows)
    return table if len(table) <= 2 else table.assign(p=holm(table["p"]))  # two groups make one test
