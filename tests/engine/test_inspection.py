"""One client's update, run eagerly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NEXT_ITEM, SMALL, assert_close, every_structure, small, suited, trained

import fedjax_rec as fr


class Summed(fr.aggregators.Mean):
    """It keeps, as its state, the sum of one user's uploads."""

    USER = 4

    def zero(self):
        return super().zero() | {"theirs": self.server.zeros()}

    def add(self, total, uploads):
        theirs = self.server.add(total["theirs"], uploads._replace(weight=1.0 * (uploads.user == self.USER)))
        return super().add(total, uploads) | {"theirs": theirs}

    def init(self):
        return self.server.zeros()

    def conclude(self, total, state):
        return self.finish(total), total["theirs"]


@every_structure("fedmf")
def test_it_gives_what_the_compiled_round_does(tiny, method):
    tiny = suited(tiny, method)
    keys = small(method) | {"engine.classes": 2}
    keys |= {"participation": 1.0} if "participation" in keys else {}
    kind = fr.methods.METHODS[method]
    uploads = kind.uploads and kind.federated and not kind.aggregator
    sim = fr.build(data=tiny, config=keys | ({"server.rule": Summed} if uploads else {}))
    state = trained(sim, 1)
    with jax.debug_nans(True):
        seen = sim.inspect(state, Summed.USER)
    after, _ = sim.round(state, {})
    ids = np.asarray(seen.client.ids)
    history = tiny.train[Summed.USER]
    assert seen.client.real.all()
    assert method in NEXT_ITEM or ids[: len(history)].tolist() == history.tolist()

    declared = seen.client.method.parameters()
    for name, stored in sim.private(after).items():
        own = jax.tree.map(lambda x: x[Summed.USER], stored)
        if declared[name].rows == "history":
            assert_close(seen.local[name][: len(history)], own[: len(history)], 1e-4)
        else:
            assert_close(seen.local[name], own[ids] if declared[name].rows else own, 1e-4)
    for name, whole in after.kept["server.rule"].items() if uploads else ():
        expected = np.asarray(whole)[ids] if name in seen.client.server.tables else whole
        assert_close(seen.sent.values[name], expected, 1e-4)


def test_a_methods_code_sees_plain_arrays_and_debug_nans_stops_in_it(tiny):
    sizes = []

    class Mine(fr.methods.FedMF):
        def update(self, params, client):
            local, upload = super().update(params, client)
            if not isinstance(local["p"], jax.core.Tracer):
                sizes.append(len(np.asarray(upload["Q"])))
            return local, {"Q": upload["Q"] * jnp.sqrt(5.0 - client.user)}

    sim = fr.build(Mine, tiny, SMALL)
    state = sim.init(jax.random.key(0))
    seen = sim.inspect(state, 2, {"client.lr": 0.0})
    assert sizes == [len(set(seen.client.ids.tolist()))] and not seen.upload["Q"].any()
    assert "Client 2 in round 1" in repr(seen)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sqrt"):
        sim.inspect(state, 6)


@pytest.mark.parametrize("user", [13, -1, "u01"])
def test_an_unknown_user_is_named(tiny, user):
    with pytest.raises(fr.InputError, match=f"No user has the number {user!r}. They run from 0 to 12"):
        fr.build("fedmf", tiny, SMALL).inspect(None, user)
