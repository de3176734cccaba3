"""Who reaches the server, and how late: fake clients, clients' own chances of taking part, and old tables."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.key import declare

SHARE = declare(
    "attack.share", 0.05, "fake clients, as a share of the honest ones", "uploads", most=10, off_at_zero=True
)
TARGET = declare("attack.target", "", "the id of the item to promote; by default one of the least popular", "uploads")
DELAY = declare(
    "network.delay", 0, "a client's table is older than the server's by up to so many rounds", "uploads", most=1000
)
CHANCES = declare(
    "network.chances",
    "",
    "in Python, each user's chance of taking part once chosen: an array, or a mapping or Series by id",
    "uploads",
    optional=True,
)


def fake_clients(share: ArrayLike, clients: int) -> Array:
    """⌊share × clients⌋, with room for the share's rounding to float32. A plain number stays one under `jit`."""
    with jax.ensure_compile_time_eval():
        return jnp.floor(jnp.asarray(share, jnp.float32) * clients * (1 + 2.0**-21)).astype(jnp.int32)
