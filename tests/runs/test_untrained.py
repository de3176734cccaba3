"""A run whose server never steps is not `ok`."""

import numpy as np
import pytest
from helpers import SMALL, command, settings

import fedjax_rec as fr

FEDMF = SMALL | {"method": "fedmf", "rounds": 3}
BUFFERED = FEDMF | {"server.rule": "buffered"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (BUFFERED | {"server.buffer": 40}, "above the 39 uploads"),
        (BUFFERED | {"server.buffer": 13, "participation": 0.3}, "above the 12 uploads"),
        (FEDMF | {"network.dropout": 1}, "loses every upload"),
        (FEDMF | {"network.chances": np.zeros(13)}, "lets nobody take part"),
    ],
)
def test_a_setting_under_which_it_never_could_is_refused(tiny, keys, cause):
    with pytest.raises(fr.InputError, match=f"{cause}.* the server would never step"):
        fr.run(data=tiny, config=keys)


def test_a_buffer_that_never_fills_gives_an_untrained_run(tiny):
    keys = BUFFERED | {"server.buffer": 39}
    runs = fr.sweep(data=tiny, config=keys, grid={"network.dropout": [0, 0.5]})
    assert runs["status"].tolist() == ["ok", "untrained"] and "UNTRAINED" in runs.report()


def test_empty_cohorts_give_an_untrained_run():
    keys = FEDMF | {"cohort.rule": "poisson", "participation": 1e-6, "data.clients": 20, "data.items": 30}
    done = command("run", *settings(keys))
    assert done.returncode == 1 and "untrained; test" in done.stdout and "UNTRAINED" in done.stdout
