"""A popularity prior that the server learns from the clients' counts, under the same clip and noise as the table.

Noise drowns the row of a rare item, since few clients move it. A count is one number, and the same in every round,
so its noise averages out.
"""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, Settings
from fedjax_rec.key import Key

PRIOR = {
    "prior.weight": Key(
        0.0, "β, the weight of an item's log-popularity in its score; 0 is no prior, and no counts", traced=False
    ),
    "prior.floor": Key(0.1, "added to an item's popularity, where 1 is the mean, before the logarithm", positive=True),
    "prior.upload": Key(0.27, "the L1 norm of a client's counts, before the clip", positive=True),
    "prior.weight_decay": Key(0.017, "this times an item's share of the counts is added to its row's weight decay"),
}


def counts(config: Settings, client: Client) -> Array:
    """`[rows]`, spread evenly over the client's history, so that every client weighs alike."""
    return config["prior.upload"] * client.positive / jnp.maximum(client.data.size, 1)


def shares(total: Array) -> Array:
    """`[items]`, from the sum of the noisy counts over all rounds."""
    total = jnp.maximum(total, 0)
    return total / jnp.maximum(total.sum(), 1e-30)


def log_prior(config: Settings, shares: Array) -> Array:
    return config["prior.weight"] * jnp.log(shares * len(shares) + config["prior.floor"])
