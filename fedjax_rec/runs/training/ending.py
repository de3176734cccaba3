"""What follows the last round: the choice of the `auto` keys, the test, and the result."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_rec.config import privacy_of
from fedjax_rec.evaluation.metrics import baseline_of
from fedjax_rec.evaluation.ranking import measured
from fedjax_rec.storage import environment

from ..results.result import Result
from ..results.traffic import clipping
from .tracking import Scores, Tracker


def choose_automatic(run: Tracker) -> dict[str, float]:
    """For each key that is "auto", try its values on the best round until two in a row validate worse."""
    config = run.config
    progress = run.progress
    chosen = {}
    for name in config.automatic() if progress.best is not None else ():
        chosen[name] = float(config.keys[name].default)
        worse = 0
        for value in config.keys[name].auto:
            sim = replace(run.sim, hyper=run.sim.placed({name: value}))
            scores = run.evaluators.scores(run.evaluators.validate, config, sim, progress.best).metrics
            if scores and config.merit(scores) > config.merit(progress.validation):
                chosen[name] = value
                worse = 0
                run.sim = sim
                progress.validation = scores
            elif (worse := worse + 1) == 2:
                break
    return chosen


def result_of(run: Tracker) -> Result:
    """Test the best round."""
    chosen = choose_automatic(run)
    config = run.config
    progress = run.progress
    data = run.evaluators.data
    rows = pd.DataFrame(progress.rows)
    test, floor = _test(run, rows) if data.has_held_out else (Scores(), Scores())
    unknown = dict.fromkeys(floor.metrics, math.nan)
    baselines: dict[str, dict[str, float]] = {"popularity": {}}
    for metric, value in floor.metrics.items():
        baselines.setdefault(baseline_of(metric), {})[metric] = value

    # If a client's rounds are secret, or follow from earlier results, every round counts against it.
    plan = config.bind(data)
    most_rounds = len(rows) if config.sampling or plan.cohort.has_priorities else min(run.most_uploads, len(rows))
    privacy = privacy_of(config, plan, most_rounds, progress.stopped and len(rows) < config["rounds"], data)
    each = run.bytes["upload_per_client"]
    arrived = {"upload_per_round": round(each * rows["arrived"].mean())} if each and "arrived" in rows else {}
    return Result(
        status="diverged" if data.has_held_out and test.ranks is None else progress.status,
        config=config.values,
        data=data,
        history=rows,
        best_round=progress.best_round,
        test=test.metrics or unknown,
        standard_error=test.errors or unknown,
        validation=progress.validation,
        baselines=baselines,
        chosen=chosen,
        privacy=privacy | {"clipping": clipping(config, rows)},
        bytes=run.bytes | arrived,
        timing={"compile_s": run.compile_s, "round_s": float(np.median(progress.round_times))},
        environment=environment(run.sim.mesh.size),
        sim=run.sim,
        state=progress.best,
        test_ranks=test.ranks,
        popularity_ranks=floor.ranks,
        resolved=config,
        by_client=progress.by_client,
        divergence=run.divergence,
        last_finite=run.last_finite,
    )


def _test(run: Tracker, rows: pd.DataFrame) -> tuple[Scores, Scores]:
    """The run's scores, and the baselines'."""
    config = run.config
    evaluators = run.evaluators
    k = config["eval.k"]
    evaluate, popularity = evaluators.test
    test = evaluators.scores(evaluate, config, run.sim, run.progress.best)
    floor = measured(evaluators.data, popularity, evaluate.part.popular_lists, k, config.extra_metrics)[0]
    floor |= evaluators.exposure(evaluate, lambda x: x.part.popularity(), k)
    if test.metrics and (latest := run.latest) is not None:  # the best round may come before an attack has worked
        exposure = evaluators.exposure(evaluate, lambda x: x(run.sim, latest), k)
        test.metrics.update(exposure)
        run.progress.validation |= {name: float(rows[f"val_{name}"].dropna().iloc[-1]) for name in exposure}
    return test, Scores(popularity, floor)
