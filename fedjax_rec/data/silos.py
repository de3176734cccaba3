"""Silos: clients that each hold many users. A column names them, or the users are dealt out, at random or by taste."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .dataset import Dataset
from .hashing import hash_ids, mix, uniform

_GROUPS = 10  # of users with a like taste
_TASTES = 16  # the length of the vectors that are clustered
_POWER_STEPS = 4
_CLUSTER_STEPS = 20
_ORDER, _START, _GAMMA, _BOOST = range(20, 24)  # the hashes


def has_silos(config: KeyValues) -> bool:
    return bool(config.get("data.silos") or config.get("data.silo_column"))


def check_silo_keys(config: KeyValues) -> None:
    if config.get("data.silo_column") and config.get("data.silos"):
        raise InputError("Give data.silos or data.silo_column, not both: the column says how many silos there are.")
    if "data.silo_alpha" in config and not config.get("data.silos"):
        raise InputError("data.silo_alpha says how unlike the silos are, so it needs their number in data.silos.")


def check_silo_count(silos: int, users: int) -> None:
    if silos > users:
        raise InputError(f"data.silos={silos:,} is above the data's {users:,} users, and every silo needs one.")


def with_named_silos(data: Dataset, pairs: pd.DataFrame) -> Dataset:
    """`pairs` has the `user` and the `silo` of the log's rows, as text."""
    pairs = pairs.drop_duplicates()
    if len(twice := pairs[pairs["user"].duplicated(keep=False)]):
        user = twice["user"].iloc[0]
        first, second = twice["silo"][twice["user"] == user].iloc[:2]
        raise InputError(
            f"The user {user!r} is in two silos, {first!r} and {second!r}. Each user must be in one silo, and "
            f"{twice['user'].nunique():,} are not. If they are different people, give them different ids."
        )
    ids, silo_of = np.unique(pairs.set_index("user")["silo"][data.user_ids].to_numpy(object), return_inverse=True)
    return replace(data, silo_of=silo_of.astype(np.int32), silo_ids=ids)


def with_dealt_silos(data: Dataset, config: KeyValues) -> Dataset:
    """With the silos of `data.silos` and `data.silo_alpha`. They follow from the seed and the training items alone."""
    keys = {name: config[name] for name in ("data.silos", "data.silo_alpha") if name in config}
    others = {name: x for name, x in data.config.items() if name not in ("data.silos", "data.silo_alpha")}
    data = replace(data, config=others | keys, silo_of=None, silo_ids=None)
    if not (silos := keys.get("data.silos")):
        return data
    check_silo_count(silos, data.users)
    if silos == data.users:
        silo_of = np.arange(silos)
    elif "data.silo_alpha" in keys:
        silo_of = _by_taste(data, silos, keys["data.silo_alpha"])
    else:
        silo_of = _places(data) % silos
    return replace(data, silo_of=silo_of.astype(np.int32), silo_ids=np.arange(silos).astype(str).astype(object))


def _places(data: Dataset) -> np.ndarray:
    """Each user's place in a random order."""
    return mix(data.seed, _ORDER, hash_ids(data.user_ids)).argsort().argsort()


def _by_taste(data: Dataset, silos: int, alpha: float) -> np.ndarray:
    """Each group of users is spread over the silos in shares that it draws from a Dirichlet distribution."""
    places = _places(data)
    groups = _clusters(_tastes(data), places.argsort()[:_GROUPS])
    silo_of = np.zeros(data.users, int)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        turns = (places[members].argsort().argsort() + 0.5) / len(members)
        silo_of[members] = np.searchsorted(_dirichlet(data.seed, group, silos, alpha).cumsum()[:-1], turns)
    return _with_none_empty(silo_of, silos, places)


def _tastes(data: Dataset) -> np.ndarray:
    """`[users, tastes]` unit vectors: the leading directions of the normalised training matrix, by the power method."""
    matrix = data.train.matrix(data.items).astype(float)
    by_user, by_item = (scipy.sparse.diags_array(np.maximum(matrix.sum(axis=axis), 1) ** -0.5) for axis in (1, 0))
    matrix = by_user @ matrix @ by_item
    vectors = uniform(data.seed, _START, hash_ids(data.user_ids)[:, None], np.arange(_TASTES)) - 0.5
    for _ in range(_POWER_STEPS):
        vectors = np.linalg.qr(matrix @ (matrix.T @ vectors))[0]
    return _unit(vectors)


def _clusters(points: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each point's cluster by k-means on the sphere, which starts from the points `first`."""
    centres = points[first]
    for _ in range(_CLUSTER_STEPS):
        nearest = (points @ centres.T).round(9).argmax(axis=1)  # rounded, so that a tie falls alike on every machine
        centres = _unit(np.eye(len(centres))[nearest].T @ points)
    return nearest


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _dirichlet(seed: int, group: int, silos: int, alpha: float) -> np.ndarray:
    """Gamma(α) is Gamma(α + 1) times U^(1/α). In logarithms, a tiny α does not underflow."""
    gamma, boost = (uniform(seed, purpose, group, np.arange(silos)) for purpose in (_GAMMA, _BOOST))
    return scipy.special.softmax(np.log(scipy.special.gammaincinv(alpha + 1, gamma)) + np.log(boost) / alpha)


def _with_none_empty(silo_of: np.ndarray, silos: int, places: np.ndarray) -> np.ndarray:
    """Each empty silo takes one user from whichever is then the largest."""
    empty = np.flatnonzero(np.bincount(silo_of, minlength=silos) == 0)
    seats = pd.Series(places).groupby(silo_of).rank().to_numpy()  # from 1 to the silo's size
    silo_of[np.argsort(-seats, kind="stable")[: len(empty)]] = empty
    return silo_of


def silo_table(data: Dataset) -> pd.DataFrame:
    """A row for each silo, with its size and its `distance` from the others.

    That is the total variation between its items' shares of its interactions, and their shares of everyone's.
    `at_random` is the distance of a silo of as many users, dealt at random.
    """
    assert data.silo_of is not None
    clients = data.as_clients
    present = ~data.forgotten
    return pd.DataFrame(
        {
            "silo": clients.user_ids,
            "users": np.bincount(data.silo_of[present], minlength=clients.users),
            "interactions": np.bincount(data.silo_of, data.train.sizes).astype(int),
            "items": clients.train.sizes,
            "distance": _distances(data, data.silo_of),
            "at_random": _distances(data, data.silo_of[_places(data)[::-1]]),
        }
    )


def _distances(data: Dataset, silo_of: np.ndarray) -> np.ndarray:
    items = data.train.items
    counts = scipy.sparse.coo_array((np.ones(len(items)), (silo_of[data.train.owners()], items))).tocsr().tocoo()
    silo, item = counts.coords
    overlap = np.minimum(counts.data / np.bincount(silo, counts.data)[silo], np.bincount(items)[item] / len(items))
    return 1 - np.bincount(silo, overlap, silo_of.max() + 1)
