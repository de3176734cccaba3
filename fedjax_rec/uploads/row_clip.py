"""A defence that needs no single upload on the server."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import Client, Params, Upload, UploadTransform, dense, factored, masked, may_be_on, scaled_rows
from fedjax_rec.key import Key
from fedjax_rec.noise.clipping import clip_l2, shrinkage


class RowClip(UploadTransform):
    """Scale each item's rows to a norm of at most `upload.row_clip`. What is not finite becomes 0."""

    keys = {"upload.row_clip": Key(0.0, "bound on the L2 norm of each row of an upload; 0 is none", off_at_zero=True)}
    keeps_guarantee = enforced = True

    def active(self) -> bool:
        return may_be_on(self.config["upload.row_clip"])

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        bound = self.config["upload.row_clip"]
        tables = self.server.tables
        norms = jnp.sqrt(row_squares(upload, tables))
        scale = jnp.where(jnp.isfinite(norms) | (bound == 0), shrinkage(norms, bound), 0)
        whole = {name: x for name, x in upload.values.items() if name not in tables}
        values = masked(jnp.isfinite(clip_l2(whole, 0)[1]) | (bound == 0), whole)
        values |= {name: scaled_rows(upload.values[name], scale) for name in tables}
        return upload._replace(values=values), state


def row_squares(upload: Upload, tables: tuple[str, ...]) -> Array:
    """`[rows]`, the squared norm of each item's rows in all tables."""
    rows = [dense(upload.values[name]).reshape(len(upload.ids), -1) for name in tables]
    return sum((jnp.square(x) @ jnp.ones(x.shape[1], x.dtype) for x in rows), jnp.zeros(len(upload.ids)))
