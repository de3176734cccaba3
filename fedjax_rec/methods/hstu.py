"""HSTU: Zhai et al., "Actions Speak Louder than Words", ICML 2024, without its bias by elapsed time."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array

from fedjax_rec.engine import History, Params
from fedjax_rec.key import Key
from fedjax_rec.models import Transducer
from fedjax_rec.models.sequences import unit_rows

from .sasrec import SASRec
from .sequence import ON_SILOS, PAPER, PRESET, annealed, by_density

_TUNED = PRESET | {
    "model.blocks": by_density(1, 2, digits=0),
    **annealed(2000, 2500),
}


class HSTU(SASRec):
    """Gated attention with no softmax gives the query. A score is its cosine with the item's row, over a temperature.

    The server broadcasts rows of length 1, so that a client's plain product is that cosine.
    """

    name = "hstu"
    source = "HSTU, ICML 2024, federated"
    keys = {"hstu.temperature": Key(0.05, "what a cosine is divided by", positive=True)}
    presets = {"paper": PAPER | {"model.dim": 50, "model.blocks": 2, "model.dropout": 0.2}, "tuned": _TUNED}
    silo_presets = {
        "tuned": ON_SILOS | {"model.init_scale": 0.125}
    }  # rows of length 1, on which a change stays as it is

    def encoder(self) -> nn.Module:
        return Transducer(self.config["model.blocks"], self.config["model.heads"], self.config["model.dropout"])

    def broadcast(self, shared: Params) -> Params:
        return shared | {"Q": unit_rows(shared["Q"])}

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        return unit_rows(super().encode(params, history, key)) / self.config["hstu.temperature"]

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        # The chain rule takes the clients' gradient from the unit rows to the server's own.
        [change] = jax.vjp(unit_rows, shared["Q"])[1](aggregate["Q"])
        return super().server_update(shared, state, aggregate | {"Q": change})
