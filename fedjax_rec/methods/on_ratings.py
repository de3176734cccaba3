"""Under `data.feedback=ratings`, a method's name may stand for another class."""

from functools import cache
from typing import Any

from fedjax_rec.engine import Implicit, Method, Ratings, is_ours
from fedjax_rec.errors import InputError

from .fedmf import FedMF
from .ials import IALS
from .rated_als import RatedALS
from .rated_mf import RatedMF

ON_RATINGS: dict[type[Method], type[Method]] = {FedMF: RatedMF, IALS: RatedALS}


class RatedMethod(Method):
    task = Ratings


@cache  # so that equal plans stay equal
def on_ratings(method: Any) -> type[Method]:
    """A user's subclass of `Method` or of `FedMF` keeps its own code, and gets the rest from the class for ratings."""
    if method.task.rated:
        return method
    if method in ON_RATINGS:
        return ON_RATINGS[method]
    parent = next(filter(is_ours, method.__mro__))
    rated = {Method: RatedMethod, FedMF: RatedMF}.get(parent)
    if rated is None or "task" in vars(method) or method.task is not Implicit:
        raise InputError(
            f"{method.name} does not take data.feedback=ratings. fedmf, fedrec and ials do, and so does a class whose "
            "task is fr.tasks.Ratings. To train on the well-rated items alone, set data.min_rating in its place."
        )
    return type(method.__name__, (method, rated), {"__module__": method.__module__})
