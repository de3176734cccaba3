"""The private parameters that a method computes on the host, before the first round."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedjax_rec.data import Dataset
from fedjax_rec.errors import InputError

from ..arrays import Params
from ..interface import Method, check_names
from ..plans.plan import Plan


def fitted(plan: Plan, data: Dataset, trained_on: Dataset | None) -> Params:
    """`[users, ...]` for the users of `data`. The server's parameters may have been `trained_on` other data."""
    if plan.makers.method.fit is Method.fit:
        return {}
    method = replace(plan, numbers={}).method  # a traced key may change later, so `fit` is given none
    half_life = method.config.get("client.half_life")
    if trained_on is None:
        found = method.fit(_weighted(data, half_life))
    else:
        found = method.refit(_weighted(trained_on, half_life), _weighted(data, half_life))
    check_names(f"The result of {method.name}'s fit", found, allowed=plan.storage.private)
    if any(np.shape(x)[:1] != (data.users,) for x in jax.tree.leaves(found)):
        raise InputError(
            f"{method.name}'s fit must give a row for each row of its matrix. For someone new, that matrix has one "
            "row more than the data has users; write refit to fit them in another way."
        )
    return found


def _weighted(data: Dataset, half_life: float | None) -> Any:
    matrix = data.train.matrix(data.items)
    if half_life:
        matrix.data = np.maximum(0.5 ** (data.ages() / half_life), 1e-30)  # so that no entry becomes a 0
    return matrix
