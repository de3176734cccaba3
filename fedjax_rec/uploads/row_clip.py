"""A defence that needs no single upload on the server."""

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine.arrays.blocks import masked
from fedjax_rec.engine.interface.client import Client, may_be_on
from fedjax_rec.engine.interface.method import Params
from fedjax_rec.engine.interface.parts import Upload, UploadTransform
from fedjax_rec.key import declare
from fedjax_rec.noise.clipping import clip_l2, shrinkage

ROW_CLIP = declare(
    "upload.row_clip", 0.0, "bound on the L2 norm of each row of an upload; 0 is none", "uploads", off_at_zero=True
)


class RowClip(UploadTransform):
    """Scale each item's rows to a norm of at most `upload.row_clip`. What is not finite becomes 0."""

    keeps_guarantee = enforced = True

    def active(self) -> bool:
        return may_be_on(ROW_CLIP(self.config))

    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        bound, tables = ROW_CLIP(self.config), self.server.tables
        norms = jnp.sqrt(row_squares(upload, tables))
        scale = jnp.where(jnp.isfinite(norms) | (bound == 0), shrinkage(norms, bound), 0)
        dense = {name: x for name, x in upload.values.items() if name not in tables}
        dense = masked(jnp.isfinite(clip_l2(dense, 0)[1]) | (bound == 0), dense)
        return upload._replace(
            values=dense | {name: client._scaled(upload.values[name], scale) for name in tables}
        ), state


def row_squares(upload: Upload, tables: tuple[str, ...]) -> Array:
    """`[rows]`, the squared norm of each item's rows in all tables."""
    rows = [upload.values[name].reshape(len(upload.ids), -1) for name in tables]
    return sum((jnp.square(x) @ jnp.ones(x.shape[1], x.dtype) for x in rows), jnp.zeros(len(upload.ids)))
