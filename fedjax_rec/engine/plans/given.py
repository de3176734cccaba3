"""The data that every device has whole: features, which items are new, and the noise's salt.

It is an argument of the program.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_rec.data import Dataset
from fedjax_rec.data.features.table import Encoded
from fedjax_rec.key import KeyValues

from ..arrays import FeatureTable, Params, take

ITEM_FEATURES, USER_FEATURES, NEW_ITEMS = GIVEN = "item_features", "user_features", "new_items"
SALT = "salt"
SILO_OF, OF_SILOS = "silo of each user", "parameters of each silo"


def given_of(names: set[str], data: Dataset, trained_on: Dataset | None = None) -> Params:
    """On the host. Scales, categories and what is new are those of the data that the server was `trained_on`."""
    source = trained_on or data
    given: Params = {}
    if NEW_ITEMS in names:
        given[NEW_ITEMS] = np.pad(source.new_items, (0, data.items - source.items), constant_values=True)
    if ITEM_FEATURES in names and source.encoded_items:
        given[ITEM_FEATURES] = FeatureTable.of(source.encoded_items, data.items)
    if USER_FEATURES in names and (users := source.encoded_users):
        given[USER_FEATURES] = FeatureTable.of(
            users if data.user_features else _of_nobody(users, data.users), data.users
        )
    return given


def salt_of(config: KeyValues, data: Dataset) -> Params:
    """Two words that make the noise another on other training data. Two runs' noise then never cancels."""
    return {SALT: np.frombuffer(data.training_digest, "<u4", 2)} if config.get("privacy.noise_from") == "data" else {}


def stand_ins(config: KeyValues) -> Params:
    """Zeros in place of all the `GIVEN`, for finding shapes."""

    def table(rows: int, features: int) -> FeatureTable:
        none = jnp.zeros((1, 1), jnp.int32)
        return FeatureTable(none, 1.0 * none, jnp.zeros((rows, features)), 0, none, jnp.zeros(rows + 1, jnp.int32), 0)

    return {
        NEW_ITEMS: jnp.zeros(config["items"], bool),
        ITEM_FEATURES: table(config["items"], config[ITEM_FEATURES]),
        USER_FEATURES: table(config["clients"], config[USER_FEATURES]),
    }


def _of_nobody(users: Encoded, count: int) -> Encoded:
    """Someone new has no features."""
    rows = np.zeros(count, int)
    return users._replace(sparse=0 * users.sparse[rows], numbers=np.zeros_like(users.numbers[rows]))


def for_client(name: str, whole: Any, user: Array, ids: Array | None) -> Any:
    """What a client has of one of the `GIVEN`: its own features, and the rows `ids` of the items', or else all."""
    if name == USER_FEATURES:
        return whole.rows(user)
    if ids is None:
        return whole
    return whole.rows(ids) if name == ITEM_FEATURES else take(whole, ids)
