"""SCAFFOLD: Karimireddy et al., "Stochastic Controlled Averaging for Federated Learning", ICML 2020."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine import (
    COPIES,
    SAM,
    SERVER_STEP,
    STEPS,
    VECTORS,
    Client,
    Parameters,
    Params,
    by_silos,
    only,
    zeroed,
)
from fedjax_rec.key import FromData, Sizes

from .factorisation import change, on_silos, server_sgd, shared_part
from .fedalt import PAPER_PARTIAL
from .fedmf import FedMF


def _sgd_rate(sizes: Sizes) -> float:
    """The fewer a silo's users or the items, the more of a batch's mean loss lies on one row."""
    return min(100, 2 * sizes.clients / sizes.silos, sizes.items / 16)


class Scaffold(FedMF):
    """FedMF, with each client's drift corrected by control variates: c on the server, and cᵤ on the client.

    1. Take K steps of SGD at the rate η, with c - cᵤ added to the gradient, to get a change Δ.
    2. Set cᵤ to cᵤ - c - Δ/(Kη). Upload Δ, and the change in cᵤ.
    3. The server steps on the mean Δ, and adds to c the sum of those changes over the number of all clients.

    A client changes cᵤ by what the server got, so c stays the mean of the cᵤ when uploads are clipped or lost.
    """

    name = "scaffold"
    source = "SCAFFOLD, ICML 2020"
    whole_table = True  # the correction moves rows that have no sample
    tracks_uploads = True
    takes = (*VECTORS, *STEPS, *SAM, *SERVER_STEP, *COPIES)
    presets = {
        # The paper has no recommender: these are FedMF's sizes, with SGD and plain averaging.
        "paper": PAPER_PARTIAL | {"participation": 1.0},
        "tuned": FedMF.presets["tuned"] | {"client.lr": 5.0, "client.epochs": 2, **server_sgd(400.0, 6e-5)},
    }
    silo_presets = on_silos({"client.lr": FromData(100, _sgd_rate), "server.lr": by_silos(1, 3)})

    def parameters(self) -> Parameters:
        declared = super().parameters()
        for name, shared in only(("Q", "W"), declared).items():
            zero = replace(zeroed(shared), trained=False)
            declared |= {
                f"c {name}": replace(zero, over_cohort=True),
                f"cu {name}": replace(zero, shared=False, common=True),
            }
        return declared

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        c, own = ({name: params[f"{kind} {name}"] for name in shared_part(self, params)} for kind in ("c", "cu"))
        correction = tree.sub(c, own)

        def drift(x: Params) -> Array:
            return tree.vdot(correction, shared_part(self, x))

        local = client.train(params, self.shared_optimizers() | self.private_optimizers(), penalty=drift)
        upload = change(self, params, local)
        share = client.server.cohort / client.server.clients
        for name, rate in self.shared_rates().items():
            distance = jnp.where(rate * client.steps > 0, rate * client.steps, 1)
            upload[f"c {name}"] = tree.scale(-share, tree.add_scale(c[name], 1 / distance, upload[name]))
        sent = client.clipped(upload)
        return local | {f"cu {name}": tree.add_scale(own[name], 1 / share, sent[f"c {name}"]) for name in own}, upload
