"""`fr.skew`: a run with skew and gamma measured, and the verdict on the contraction."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_rec.config import ConfigSource, as_probes
from fedjax_rec.engine.watching import private_rate
from fedjax_rec.reports import Figure, Report, TableAndNotes
from fedjax_rec.runs.planning import DataSource, MethodSource, gather_layers
from fedjax_rec.runs.results.files import SKEW_FILES
from fedjax_rec.runs.results.result import Result
from fedjax_rec.runs.run import run_in
from fedjax_rec.storage import SUMMARY_FORMAT, Folder, Output
from fedjax_rec.theory import Gamma, Skew, fit_rate, skew_bound


@dataclass(frozen=True, repr=False, eq=False)
class SkewReport(Report):
    """`table` has a row a round, and `clients` a row for each client in each. `result` is the run itself."""

    result: Result

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.result.history.filter(regex="^(round$|gap_|gamma_|skew_)")

    @property
    def clients(self) -> pd.DataFrame:
        return self.result.clients

    @cached_property
    def contraction(self) -> dict[str, Any]:
        """Whether every client's gap shrank in every round, and the paper's bound with measured constants.

        `held` is None if nothing could be measured, and `bound` is None unless it held.
        """
        table = self.table
        ratios = table["gamma_count"].sum()
        gamma = table["gamma_max"].max()
        rate = self._rate()
        skew_per_gap = table["skew_per_gap"].max()
        last = table.iloc[-1]
        fitted = fit_rate(table["gap_mean"].to_numpy())
        numbers = {
            "eta": rate,
            "K": skew_per_gap,
            "first_gap": last["gap_first"],
            "gamma_max": gamma,
            "gamma_median": table["gamma_median"].median(),
            "above_1": (table["gamma_above_1"] * table["gamma_count"]).sum() / ratios if ratios else np.nan,
            "rate": fitted.gamma,
            "rate_low": fitted.low,
            "rate_high": fitted.high,
            "measured_sum": rate * last["skew_sum"],
            "bound": skew_bound(rate, skew_per_gap, last["gap_first"], gamma).value,
        }
        held = False if self.result.status == "diverged" else bool(gamma < 1) if ratios else None
        found = {name: float(x) if np.isfinite(x) else None for name, x in numbers.items()}
        return {"held": held} | found | ({} if held else {"bound": None})

    @cached_property
    def buffer(self) -> pd.DataFrame:
        """Each client's mean `skew` and `skew_left`, and whether the buffer `reduced` it. Empty without a buffer."""
        rows = self.clients.reindex(columns=["user", "skew", "skew_left"]).dropna()
        means = rows.groupby("user", sort=False).mean()
        return means.assign(reduced=means["skew_left"] < means["skew"])

    def _on_the_buffer(self) -> list[str]:
        clients = self.buffer
        if not (clients["skew"] > 0).any():
            return []
        return [
            f"The buffer reduced the skew of {clients['reduced'].sum():,} of {len(clients):,} clients. "
            f"The median client is left with {(clients['skew_left'] / clients['skew']).median():.1%} of it."
        ]

    def _rate(self) -> float:
        """η. If it changes from round to round, its largest value keeps the bound a bound."""
        sim = self.result.sim
        state = self.result.state or sim.init(jax.random.key(0))
        rounds = (replace(state, round=state.round * 0 + t) for t in range(len(self.table)))
        return float(f"{np.max([float(private_rate(sim, x)) for x in rounds]):.5g}")

    def verdict(self) -> list[str]:
        found = self.contraction
        if self.result.status == "diverged":
            return ["The contraction did not hold: the run diverged. The assumption fails, so there is no bound."]
        if found["held"] is None:
            return ["The contraction could not be measured: no client had a gap in two rounds. Run more rounds."]
        text = {name: "not finite" if x is None else f"{x:.4g}" for name, x in found.items()}
        held = "held" if found["held"] else "did not hold"
        bound = "The paper's bound is {bound}." if found["held"] else "The assumption fails, so there is no bound."
        total = "η times the summed skew is {measured_sum}, with η = {eta}, K = {K} and ‖δ(0)‖ = {first_gap}. " + bound
        if found["eta"] is None:
            total = "No optimiser steps on this method's private parameters, so it has no η, and there is no bound."
        return [
            f"The contraction {held}: the largest γ of a client is {text['gamma_max']}, "
            f"the median is {text['gamma_median']}, and {found['above_1']:.1%} are above 1.",
            f"The mean gap changes by a factor of {text['rate']} a round "
            f"(95% interval {text['rate_low']} to {text['rate_high']}).",
            total.format(**text),
        ]

    def plot(self) -> Figure:
        """The gap, its ratio, and the skew with its terms, by round."""
        from .theory_plots import skew_and_gamma

        return skew_and_gamma(self.table, self.result)

    def plot_clients(self) -> Figure:
        """The distribution of γ by round, and each client's skew against the length of its history."""
        from .theory_plots import by_client

        return by_client(self.result)

    def save(self, output: Output) -> None:
        table, plot, clients_plot, verdict = SKEW_FILES
        output.write(table, self.table.to_csv(index=False))
        output.plot(plot, self.plot)
        output.plot(clients_plot, self.plot_clients)
        output.write(verdict, {"format": SUMMARY_FORMAT} | self.contraction)

    def heading(self) -> str:
        return self.result.title()

    def as_text(self) -> TableAndNotes:
        text, notes = self.result.as_text()
        return text, [*notes, *self.verdict(), *self._on_the_buffer()]


def skew(
    method: MethodSource = None,
    data: DataSource = None,
    config: ConfigSource = None,
    *,
    out: Folder | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **keys: Any,
) -> SkewReport:
    """`fr.run` with the probes `Skew` and `Gamma`. `out` also gets skew.csv, contraction.json and two plots.

    Args:
        method: as in `fr.run`.
        data: as in `fr.run`.
        config: as in `fr.run`.
        out: as in `fr.run`.
        resume: as in `fr.run`.
        progress: as in `fr.run`.
        **keys: keys that override `config`.

    Returns:
        A report with `table`, a row a round, `clients`, `contraction`, `buffer`, `result` and two plots.

    Examples:
        >>> fr.skew("fedmf", data, rounds=5).contraction
    """
    layers = gather_layers(
        method, data, config, keys | {"probes": [Skew(), Gamma(), *as_probes(keys.get("probes", []))]}
    )
    with Output.locked(out, resume) as output:
        report = SkewReport(run_in(output, layers, data, resume, progress, reports=SKEW_FILES))
        report.save(output)
    return report
