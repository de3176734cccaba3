"""What `fr.over_time` gives back."""

from __future__ import annotations

import pandas as pd

from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.reports import Figure, TableAndNotes

AFRESH, GOING_ON, NEVER = WAYS = "afresh", "going on", "never"
_LABELS = {AFRESH: "trained afresh", GOING_ON: "going on from the last block", NEVER: "never retrained"}


class OverTime(pd.DataFrame):
    """A row for each `block` and each `way` of retraining: `afresh`, `going on` or `never`.

    Beside the test metrics it has popularity's, the tested `users`, and the `rounds` and the `seconds` of training.
    `new_users` and `new_items` are the shares of the block's interactions whose user or item had none before.

    Examples:
        >>> fr.over_time("fedmf", "ratings.csv", blocks=2, rounds=4).plot_blocks()  # doctest: +SKIP
    """

    _metadata = ["metric"]
    metric: str  # the one that chose each run's round

    @property
    def _constructor(self) -> type[OverTime]:
        return OverTime

    def plot_blocks(self, metric: str | None = None) -> Figure:
        """A test metric in each block, and how much of each block is new."""
        from fedjax_rec.reports.figures import BASELINE, in_words, legend_above, panels, series

        metric = metric or self.metric
        figure, (scores, shares) = panels(2, "Each block of time, tested after training on what came before")
        for i, (way, rows) in enumerate(self.groupby("way", sort=False)):
            scores.plot(rows["block"], rows[metric], label=_LABELS[way], **series(i))
        blocks = self.drop_duplicates("block")
        scores.plot(blocks["block"], blocks[_floor(metric)], label=baseline_of(metric), **BASELINE)
        shares.plot(blocks["block"], blocks["new_users"], label="by new users", **series(3))
        shares.plot(blocks["block"], blocks["new_items"], label="with new items", **series(4))
        for axis, label in ((scores, f"test {in_words(metric)}"), (shares, "share of the interactions")):
            axis.set(xlabel="block", ylabel=label, xticks=blocks["block"], ylim=(0, None))
            legend_above(axis)
        return figure

    def as_text(self) -> TableAndNotes:
        blocks = self.drop_duplicates("block").set_index("block")
        scores = self.pivot(index="block", columns="way", values=self.metric)[list(self["way"].unique())]
        scores[baseline_of(self.metric)] = blocks[_floor(self.metric)]
        shares = blocks[["new_users", "new_items"]].map("{:.0%}".format)
        text = pd.concat([blocks[["from", "users"]], shares, scores.map("{:.4f}".format)], axis=1).reset_index()
        later = self[self["block"] > 1].groupby("way", sort=False)
        means = ", ".join(f"{way} {x:.4f}" for way, x in later[self.metric].mean().items())
        seconds = later["seconds"].sum()
        failed = self[self["status"] != "ok"]
        return pd.DataFrame(text), [
            *(f"Block {row.block}, {row.way}: {row.status}." for row in failed.itertuples()),
            f"The scores are the test's {self.metric}. From block 2 on, their means are: {means}.",
            f"Training took {seconds[AFRESH]:.1f} s afresh, and {seconds[GOING_ON]:.1f} s going on, without compiling.",
            "new_users, new_items: the share of a block's interactions whose user or item had none before. Only users "
            "with enough earlier items are tested.",
            "Under `never` the server keeps the first block's parameters, and each client still learns its own.",
        ]


def _floor(metric: str) -> str:
    return f"{baseline_of(metric)}_{metric}"
