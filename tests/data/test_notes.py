"""Notes are strings with a kind and a subject, which survive copies and storage."""

import copy
import pickle

import pandas as pd
import pytest

import fedjax_rec as fr
from fedjax_rec.data import CHECK, READ, notes_from_text, with_features
from fedjax_rec.storage.datasets import load_dataset, save_dataset


@pytest.fixture
def data(frame):
    rated = frame.assign(rating=[1 + row % 5 for row in range(len(frame))])
    colours = pd.DataFrame({"item": frame.iloc[:1, 1], "colour": "red"})
    return fr.load(rated, {"data.feedback": "ratings", "data.item_features": colours})


def kinds(data):
    return [(str(note), note.kind, note.subject) for kind in (READ, CHECK) for note in data.notes_of(kind)]


def test_notes_have_kinds_and_subjects(data):
    assert [note.subject for note in data.notes_of(READ)] == ["ratings", "item features"]
    assert data.notes_of(CHECK)[-1].startswith("check: item features: ")


def test_kinds_survive_copies_and_storage(data, tmp_path):
    with open(tmp_path / "data.npz", "wb") as file:
        save_dataset(data, file)
    for other in (copy.deepcopy(data), pickle.loads(pickle.dumps(data)), load_dataset(tmp_path / "data.npz")):
        assert other.notes == data.notes and kinds(other) == kinds(data)
        without = with_features(other, {"data.source": "synthetic", "data.item_features": "none"})
        assert not any("item features" in note for note in without.notes)


@pytest.mark.parametrize("text", ["read ratings.csv", "", "time: column 4 ('check: a')", "two\nlines"])
def test_other_text_is_a_plain_note(text):
    [note] = notes_from_text([text])
    assert (note, note.kind, note.subject) == (text, "", "")
