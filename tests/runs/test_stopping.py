"""A run that a callback or its patience has stopped, and how it goes on."""

import numpy as np
import pandas as pd
from helpers import SMALL

import fedjax_rec as fr

STILL = SMALL | {"client.lr": 0, "server.lr": 0, "eval.every": 2, "eval.patience": 2}


def test_numpys_true_stops_a_run_which_then_goes_on_as_an_unbroken_one(tiny, tmp_path):
    stopped = fr.run("fedmf", tiny, SMALL, rounds=10, out=tmp_path, callback=lambda row: np.int32(row["round"]) == 5)
    assert len(stopped.history) == 5
    resumed = fr.run(out=tmp_path, resume=True, rounds=12)
    unbroken = fr.run("fedmf", tiny, SMALL, rounds=12, callback=lambda row: 1)
    pd.testing.assert_frame_equal(*(x.history.drop(columns="seconds") for x in (resumed, unbroken)))
    assert resumed.test == unbroken.test


def test_a_run_out_of_patience_goes_on_with_more_of_it_or_with_more_rounds(tiny, tmp_path):
    def length(**keys):
        return len(fr.run(out=tmp_path, resume=True, **keys).history)

    assert len(fr.run("fedmf", tiny, STILL, rounds=50, out=tmp_path).history) == length() == 6
    assert length(**{"eval.patience": 4}) == 10
    assert length(rounds=60) == length() == 18
