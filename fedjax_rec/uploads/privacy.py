"""The transforms that bound an upload and give a run its ε: the row clip, damping, the clip, and noise."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fedjax_rec.engine import (
    Client,
    Outer,
    Params,
    Privacy,
    Upload,
    UploadTransform,
    dense,
    factored,
    is_outer,
    masked,
    may_be_on,
    scaled_rows,
)
from fedjax_rec.key import Key
from fedjax_rec.noise.clipping import clip_l2, damp, mean_direction, shrinkage


class RowClip(UploadTransform):
    """Scale each item's rows to a norm of at most `upload.row_clip`. What is not finite becomes 0."""

    keys = {"upload.row_clip": Key(0.0, "bound on the L2 norm of each row of an upload; 0 is none", off_at_zero=True)}
    keeps_guarantee = enforced = tiled = True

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


class Damp(UploadTransform):
    """Remove `privacy.damping` of each row's part along the mean row of the server's table."""

    keys = {
        "privacy.damping": Key(
            0.0,
            "share of an upload's part along the table's mean row to remove before the clip",
            most=1,
            off_at_zero=True,
        )
    }
    keeps_guarantee = tiled = True

    def active(self) -> bool:
        return may_be_on(self.config["privacy.damping"])

    def begin(self) -> None:
        shared = self.server.shared
        self._directions = {name: mean_direction(shared[name]) for name in self.server.tables if name in shared}

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        def damped(rows: Any, direction: Array) -> Any:
            if is_outer(rows):
                return Outer(rows.column, damped(rows.vector[None], direction)[0])
            return damp(rows, direction, self.config["privacy.damping"])

        tables = {name: damped(upload.values[name], direction) for name, direction in self._directions.items()}
        return upload._replace(values=upload.values | tables), state


class Clip(UploadTransform):
    """The clip's place among the transforms. It scales the whole upload to a norm of at most `privacy.clip`."""

    keys = {
        "privacy.clip": Key(0.0, "bound C on an upload's norm, L1 for `laplace` and otherwise L2; 0 is none"),
        "privacy.clip_quantile": Key(
            0.0,
            "let the clip follow this quantile of the uploads' norms, from `privacy.clip` on; 0 is a fixed clip",
            most=0.999,
            off_at_zero=True,
        ),
    }
    keeps_guarantee = tiled = True

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        return self.server.privacy.clip(upload, client), state


class Noise(Privacy):
    """The privacy part, which has the clip, the noise of `privacy.mechanism`, and their ε.

    A round draws the whole cohort's noise at once, in `pooled`. If a later part needs each upload with its own noise,
    that comes from `observed`. A subclass may write both, but only a `fr.privacy.Mechanism` has an ε of its own.

    With `privacy.clip_quantile`, each client also sends a bit: whether its norm was within the clip.
    From their noisy share b, the server multiplies the clip, and the noise with it, by exp(-0.2(b - the quantile)).
    """
