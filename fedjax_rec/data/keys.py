"""The keys that say what to read, and how to split it. Several readers share each."""

from dataclasses import replace
from typing import Any

from fedjax_rec.key import Key

from .dataset import CANDIDATES
from .holding_out import SPLITS
from .readers.values import DATE_ORDERS

_SHARE: dict[str, Any] = {"positive": True, "most": 1, "traced": False}
_SOURCES = "a file, `none`, or with generated data `synthetic`. In Python, a DataFrame, a mapping or a matrix too"
_COLUMNS = "between commas, each as NAME or NAME:KIND, and `+` for all the others"

OF_FEATURES = {
    "data.item_features": Key("", f"the items' features: {_SOURCES}", optional=True),
    "data.user_features": Key("", f"the users' features: {_SOURCES}", optional=True),
    "data.item_feature_columns": Key("", f"the columns to read of the items' features, {_COLUMNS}", optional=True),
    "data.user_feature_columns": Key("", f"the columns to read of the users' features, {_COLUMNS}", optional=True),
}
_ENCODING = Key("utf-8", "the text encoding of the data's files, and of those of features")
OF_ALL_DATA = {
    "data.source": Key("synthetic", "`synthetic`, a name or a path; the same as `--data`"),
    "data.seed": Key(0, "seed of the split, the candidates and the generator"),
    "data.min_interactions": Key(
        5, "users with fewer distinct items are dropped; at least 3, but 1 under `data.split=none`", least=1
    ),
    "data.min_item_interactions": Key(1, "items with fewer distinct users are dropped", least=1),
    "data.split": Key(
        "last",
        "hold out each user's last items, all after one time, a share of each user's, whole items, or nothing",
        choices=SPLITS,
    ),
    "data.validation_share": Key(
        0.1,
        "under `time` or `ratio` the share of the interactions for validation; under `new-items`, of the items",
        **_SHARE,
    ),
    "data.test_share": Key(0.1, "the same for the test", **_SHARE),
    "data.validation_from": Key(
        "", "under `time`, the first moment of validation, in place of its share", optional=True
    ),
    "data.test_from": Key("", "under `time`, the first moment of the test, in place of its share", optional=True),
    "data.test_until": Key(
        "", "under `time`, the moment at which the test ends; later rows are dropped", optional=True
    ),
    "data.minimums_count": Key(
        "training",
        "under `time`, what the two minimums count: the `training` part, or `all`, so that the future picks users",
        choices=("training", "all"),
        optional=True,
    ),
    "data.candidates": Key(
        CANDIDATES, "sampled negatives that a held-out item is ranked against", least=1, most=10_000
    ),
    "data.feedback": Key(
        "implicit", "whether a client has only its items, or a rating of each", choices=("implicit", "ratings")
    ),
    "data.rating_range": Key(
        "", "the ratings' scale, as `1..5`; rows outside it are dropped. By default, that of training", optional=True
    ),
    "data.silos": Key(0, "deal the users into so many silos, which are then the clients; 0 is none", optional=True),
    "data.silo_alpha": Key(
        1.0,
        "α of the Dirichlet shares in which each taste is spread over the silos: the lower, the more they differ. By "
        "default users are dealt at random",
        traced=False,
        least=1e-6,
        most=1e9,
        optional=True,
    ),
    "data.forgotten": Key(1, "how many users `forget` has erased; it sets this itself", least=1, optional=True),
    "data.retrained": Key(
        "last", "the split of the run whose data `retrain` took; it sets this itself", choices=SPLITS, optional=True
    ),
    "data.encoding": replace(_ENCODING, optional=True),
    **OF_FEATURES,
}
OF_SYNTHETIC = {
    "data.clients": Key(
        2000, "users of `synthetic`; of other data, a seeded sample of so many, by default all", least=1
    ),
    "data.whole_catalogue": Key(True, "whether `synthetic` keeps the items that no user drew"),
    "data.items": Key(1000, "items of `synthetic`", least=20),
    "data.follow": Key(
        0.0,
        "gives `synthetic` times: this share of a user's items follow from the item before",
        most=0.9,
        traced=False,
        optional=True,
    ),
}
OF_TABLES = {
    "data.clients": replace(OF_SYNTHETIC["data.clients"], optional=True),
    "data.min_rating": Key(0.0, "rows with a lower rating are dropped", least=-1e38, traced=False, optional=True),
    "data.user_column": Key("", "the column of users: its name, or its number from 1"),
    "data.item_column": Key("", "the column of items: its name, or its number from 1"),
    "data.rating_column": Key("", "the column of ratings: its name or its number"),
    "data.time_column": Key(
        "", "the column of times: its name, its number, `none`, or `rows` if the rows are in time order"
    ),
    "data.label_column": Key("", "a column whose rows with 0 are no interactions, or `none`", optional=True),
    "data.split_column": Key("", "a column that names each row's part, or `none`", optional=True),
    "data.silo_column": Key("", "a column that names each row's silo", optional=True),
    "data.date_order": Key("auto", "how to read a date such as 01/02/2024", choices=("auto", *DATE_ORDERS)),
    "data.missing": Key(
        "", "the marks of a gap in ids, ratings and features, between commas; `empty` is an empty rating", optional=True
    ),
}
OF_FILES = {
    "data.file": Key("", "the file to read in a zip or a folder, the sheet of an .xlsx, or the variable of a .mat"),
    "data.layout": Key(
        "auto",
        "a row an interaction, a line a user, or a row a user and a column an item",
        choices=("auto", "table", "lists", "matrix"),
    ),
    "data.separator": Key("", "what stands between a file's fields: any text, `tab` or `space`"),
    "data.encoding": _ENCODING,
}
DATA_KEYS = OF_ALL_DATA | OF_TABLES | OF_FILES | OF_SYNTHETIC
