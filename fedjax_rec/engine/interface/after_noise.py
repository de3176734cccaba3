"""A client as the transforms see it once its upload has its own noise."""

from typing import Any

import jax.numpy as jnp

from fedjax_rec.errors import InputError

from .client import Client

_PUBLIC = ("user", "round", "items", "server", "method", "weight", "tile")


class AfterNoise(Client):
    """It has a row for every item, and none of the user's data. So whatever a transform does with it keeps the ε."""

    def __init__(self, client: Client) -> None:
        public = {name: getattr(client, name) for name in _PUBLIC}
        rows = {"ids": jnp.arange(client.items, dtype=jnp.int32), "real": jnp.ones(client.items, bool)}
        vars(self).update(public | rows, _declared=client.method.parameters(), measures={})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(
            f"A transform after the noise cannot read the client's own data, as client.{name.lstrip('_')} does. "
            "That would go around the noise. Set after_clip = False, to run before the clip."
        )
