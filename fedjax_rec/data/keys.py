"""The keys that say what to read, and how to split it. Several readers share each."""

from typing import Any

from fedjax_rec.data.dataset import CANDIDATES
from fedjax_rec.data.holding_out import SPLITS
from fedjax_rec.data.readers.values import DATE_ORDERS
from fedjax_rec.key import declare

_SHARE: dict[str, Any] = {"positive": True, "most": 1, "traced": False}
KEYS = (
    declare("data.source", "synthetic", "`synthetic`, a name or a path; the same as `--data`"),
    declare("data.seed", 0, "seed of the split, the candidates and the generator"),
    declare(
        "data.min_interactions",
        5,
        "users with fewer distinct items are dropped; at least 3, but 1 under `data.split=none`",
        least=1,
    ),
    declare("data.min_item_interactions", 1, "items with fewer distinct users are dropped", least=1),
    declare(
        "data.min_rating",
        0.0,
        "rows with a lower rating are dropped",
        "table",
        least=-1e38,
        traced=False,
        optional=True,
    ),
    declare(
        "data.split",
        "last",
        "hold out each user's last items, all after one time, a share of each user's, or nothing",
        choices=SPLITS,
    ),
    declare(
        "data.validation_share", 0.1, "under `time` or `ratio`, the share of the interactions for validation", **_SHARE
    ),
    declare("data.test_share", 0.1, "under `time` or `ratio`, the share of the interactions for the test", **_SHARE),
    declare(
        "data.validation_from", "", "under `time`, the first moment of validation, in place of its share", optional=True
    ),
    declare("data.test_from", "", "under `time`, the first moment of the test, in place of its share", optional=True),
    declare(
        "data.minimums_count",
        "training",
        "under `time`, what the two minimums count: the `training` part, or `all`, so that the future picks users",
        choices=("training", "all"),
        optional=True,
    ),
    declare(
        "data.candidates", CANDIDATES, "sampled negatives that a held-out item is ranked against", least=1, most=10_000
    ),
    declare("data.clients", 2000, "users of `synthetic`", "synthetic", least=1),
    declare("data.items", 1000, "items of `synthetic`", "synthetic", least=20),
    declare("data.user_column", "", "the column of users: its name, or its number from 1", "table"),
    declare("data.item_column", "", "the column of items: its name, or its number from 1", "table"),
    declare("data.rating_column", "", "the column that `data.min_rating` reads: its name or its number", "table"),
    declare(
        "data.time_column",
        "",
        "the column of times: its name, its number, `none`, or `rows` if the rows are in time order",
        "table",
    ),
    declare(
        "data.date_order", "auto", "how to read a date such as 01/02/2024", "table", choices=("auto", *DATE_ORDERS)
    ),
    declare(
        "data.missing", "", "ids that stand for no id, between commas; their rows are dropped", "table", optional=True
    ),
    declare(
        "data.file",
        "",
        "the file to read in a zip or a folder, the sheet of an .xlsx, or the variable of a .mat",
        "file",
    ),
    declare(
        "data.layout",
        "auto",
        "a row an interaction, a line a user, or a row a user and a column an item",
        "file",
        choices=("auto", "table", "lists", "matrix"),
    ),
    declare("data.separator", "", "what stands between a file's fields: any text, `tab` or `space`", "file"),
    declare("data.encoding", "utf-8", "the file's text encoding", "file"),
)
