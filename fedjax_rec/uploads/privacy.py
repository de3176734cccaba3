"""The transforms that give a run its ε: damping, the clip, and noise."""

from typing import Any

from jax import Array

from fedjax_rec.engine import (
    Client,
    Outer,
    Params,
    Privacy,
    Upload,
    UploadTransform,
    factored,
    is_outer,
    may_be_on,
)
from fedjax_rec.key import Key
from fedjax_rec.noise.clipping import damp, mean_direction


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
    keeps_guarantee = True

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
    keeps_guarantee = True

    @factored
    def apply(self, upload: Upload, state: Params, client: Client) -> tuple[Upload, Params]:
        return self.server.privacy.clip(upload, client), state


class Noise(Privacy):
    """The privacy part, which has the clip, the noise of `privacy.mechanism`, and their ε.

    A round draws the whole cohort's noise at once, in `pooled`. For other noise, write that and `observed` in a
    subclass. With `privacy.clip_quantile`, each client also sends a bit: whether its norm was within the clip.
    From their noisy share b, the server multiplies the clip, and the noise with it, by exp(-0.2(b - the quantile)).
    """
