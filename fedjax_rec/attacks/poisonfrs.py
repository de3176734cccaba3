"""PoisonFRS: Yin et al., "Poisoning Federated Recommender Systems with Fake Users", WWW 2024."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, Method, Parameter, Parameters, Params
from fedjax_rec.key import Key

from .attack import Targeted

_POPULAR = 5
_AMPLIFICATION = 10


class PoisonFRS(Targeted):
    """Pull the target's row to a multiple of the popular rows.

    1. At round `attack.start`, save Q. The aim is 10 times the mean of the 5 rows least like the mean row.
    2. Upload aim - q for the target. As cover, upload saved - q for the 58 rows that have drifted most.

    A server that multiplies the fakes' uploads by more than 1 would overshoot, so they are divided by that factor.
    """

    width = 59
    keys = {"attack.start": Key(50.0, "the rounds for which `poisonfrs` waits")}

    def first_round(self) -> int:
        return math.ceil(self.config["attack.start"])

    def parameters(self, messages: Parameters) -> Parameters:
        super().parameters(messages)
        shapes = {"begun": (), "saved": (self.config["items"], *messages["Q"].shape)}
        return {name: Parameter(shape=shape, common=True) for name, shape in shapes.items()}

    def rows(self, target: Array, state: Params) -> Array:
        items = self.server.items
        drift = jnp.square(self.server.shared["Q"] - state["saved"]).sum(axis=1).at[target].set(-1)
        cover = jnp.where(state["begun"] > 0, jax.lax.top_k(drift, min(self.width, items) - 1)[1], items)
        return jnp.pad(jnp.append(target, cover), (0, self.width - 1 - len(cover)), constant_values=items)

    def changes(self, method: Method, params: Params, state: Params, client: Client) -> tuple[Params, Params]:
        started = self.server.round >= self.config["attack.start"]
        saved = jnp.where(state["begun"] > 0, state["saved"], self.server.shared["Q"])
        popular = jax.lax.top_k(-saved @ saved.mean(axis=0), min(_POPULAR, len(saved)))[1]
        aim = _AMPLIFICATION * saved[popular].mean(axis=0)
        wanted = saved.at[client.ids].get(mode="clip").at[0].set(aim)
        share = self.config["attack.share"]
        gain = jnp.maximum(self.config["server.lr"] * share / (1 + share), 1)
        return {"Q": started * (wanted - params["Q"]) / gain}, {"begun": 1.0 * started, "saved": saved}
