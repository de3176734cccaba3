"""MovieLens's files of films and of users. They have no header, and are known by their names."""

import pandas as pd

from fedjax_rec.errors import InputError

from ..readers.text import File, Text

GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)
# Each file's separator and columns.
LAYOUTS = {
    "u.data": ("\t", ("user_id", "item_id", "stars", "when")),
    "u.item": ("|", ("item_id", "title", "released", "video", "address", *GENRES)),
    "u.user": ("|", ("user_id", "age", "gender", "occupation", "zip")),
    "movies.dat": ("::", ("item_id", "title", "genres")),
    "users.dat": ("::", ("user_id", "gender", "age", "occupation", "zip")),
}


def fits(file: File) -> bool:
    """Whether a file has one of those names, and begins as that file does."""
    if file.name not in LAYOUTS:
        return False
    separator, names = LAYOUTS[file.name]
    first = next(filter(str.strip, Text(file, "latin-1").sample), "").split(separator)
    return len(first) == len(names) and first[0].strip().isdecimal()


def read_columns(file: File) -> pd.DataFrame:
    """All of a file's columns, as text."""
    separator, names = LAYOUTS[file.name]
    lines = enumerate(Text(file, "latin-1").lines(), 1)
    rows = {number: [x.strip() for x in line.split(separator)] for number, line in lines if line.strip()}
    for number, row in rows.items():
        if len(row) != len(names):
            raise InputError(f"{file}, line {number}: {len(row)} columns, where MovieLens's has {len(names)}.")
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=f"{file}, line"), names, dtype=str)


def read_features(file: File) -> pd.DataFrame:
    """A film's year and genres, or a user's age, gender and occupation."""
    frame = read_columns(file)
    if "user_id" in frame:
        return frame[["user_id", "age", "gender", "occupation"]].astype({"occupation": "category"})
    if "released" in frame:
        marked = frame[list(GENRES)].eq("1").to_numpy()
        genres = [[genre for genre, has in zip(GENRES, row, strict=True) if has] for row in marked]
        return frame[["item_id"]].assign(year=frame["released"].str[-4:], genres=genres)
    year = frame["title"].str.extract(r"\((\d{4})\)$")[0]
    return frame[["item_id"]].assign(year=year, genres=frame["genres"].str.split("|", regex=False))
