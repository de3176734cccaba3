"""HSTU: Zhai et al., "Actions Speak Louder than Words", ICML 2024, without its bias by elapsed time."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array

from fedjax_rec.engine import History, Params
from fedjax_rec.key import FromData, Key
from fedjax_rec.models import Transducer
from fedjax_rec.models.sequences import unit_rows

from .sequence import (
    ATTENTION,
    ON_SILOS,
    PAPER,
    PRESET,
    SequenceMethod,
    annealed,
    by_density,
    check_heads,
    cohort_share,
    window_between,
)

_TUNED = PRESET | {
    "participation": cohort_share(0.017),
    "model.blocks": by_density(2, 4, digits=0),
    "model.heads": 2,
    "model.dropout": by_density(0.6, 0.15),
    "sequence.window": window_between(20, 128),
    "sequence.negatives": FromData(256, lambda sizes: 2 ** by_density(8, 9, digits=0).at(sizes)),
    "server.lr": by_density(0.003, 0.008, digits=4),
    "server.weight_decay": by_density(0.5, 0.1),
    "hstu.temperature": by_density(0.07, 0.05, digits=3),
    **annealed(3000, 2500),
}


class HSTU(SequenceMethod):
    """Gated attention with no softmax gives the query. A score is its cosine with the item's row, over a temperature.

    The server broadcasts rows of length 1, so that a client's plain product is that cosine.
    """

    name = "hstu"
    source = "HSTU, ICML 2024, federated"
    keys = ATTENTION | {"hstu.temperature": Key(0.05, "what a cosine is divided by", positive=True)}
    presets = {"paper": PAPER | {"model.dim": 50, "model.blocks": 2, "model.dropout": 0.2}, "tuned": _TUNED}
    silo_presets = {
        "tuned": ON_SILOS | {"model.init_scale": 0.125}
    }  # rows of length 1, on which a change stays as it is

    def check(self) -> None:
        check_heads(self.config)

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
