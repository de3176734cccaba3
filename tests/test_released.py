"""tests/stored/released.json is the public surface of the release. It may grow, and nothing in it may go."""

import json
from pathlib import Path

import pytest
from surface import surface

from fedjax_rec.config.keys import KEYS
from fedjax_rec.config.resolver import resolve
from fedjax_rec.vertical.keys import KEYS as VERTICAL_KEYS

RELEASED = json.loads((Path(__file__).parent / "stored" / "released.json").read_text())


def test_every_name_takes_the_arguments_that_it_took():
    now = surface()["names"]
    for name, arguments in RELEASED["names"].items():
        by_place = [x for x in arguments if x.endswith("POSITIONAL_OR_KEYWORD")]
        assert set(arguments) <= set(now[name]) and now[name][: len(by_place)] == by_place, name


def test_every_flag_and_key_is_still_there():
    now = surface()["flags"]
    assert all(set(flags) <= set(now[command]) for command, flags in RELEASED["flags"].items())
    assert set(RELEASED["keys"]) <= set(KEYS)
    assert RELEASED["vertical keys"].items() <= {name: key.default for name, key in VERTICAL_KEYS.items()}.items()


@pytest.mark.parametrize("case", RELEASED["settings"])
def test_every_preset_keeps_its_values(case):
    method, preset = case.split()
    mended = {"client.resample": True} if case == "fedrecgel paper" else {}  # its authors draw anew in every round
    assert (RELEASED["settings"][case] | mended).items() <= resolve(
        [{"method": method, "preset": preset}]
    ).values.items()
