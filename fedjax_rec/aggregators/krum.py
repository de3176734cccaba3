"""Multi-Krum: Blanchard et al., "Machine Learning with Adversaries", NeurIPS 2017."""

import jax
import jax.numpy as jnp

from fedjax_rec.engine import Params
from fedjax_rec.errors import InputError
from fedjax_rec.key import Key

from .kept import Cohort, Kept
from .order import TRIM, check_trim, share_of

_TOO_LARGE = 1e30  # a squared norm past which distances would overflow


class Krum(Kept):
    """The mean of the whole uploads that lie closest to their neighbours. It is quadratic in the cohort.

    Of n uploads, f = ⌊`server.trim` × n⌋ are taken to be fake. Each is scored by the sum of its squared distances
    to the n - f - 2 nearest. An upload that is not finite counts as not sent.
    """

    name = "krum"
    robust = True
    keys = TRIM | {
        "server.keep": Key(0, "the uploads that `krum` averages; 0 is all but those taken to be fake"),
    }

    def check(self) -> None:
        check_trim(self.config["server.trim"])
        cohort = max(round(self.config["participation"] * self.config["clients"]), 1)
        if cohort < (least := 2 * int(self.config["server.trim"] * cohort) + 3):
            raise InputError(f"krum needs at least {least} clients in a round at this server.trim, but has {cohort}.")

    def against_pooling(self) -> str:
        return "server.rule=krum compares single uploads"

    def finish(self, cohort: Cohort) -> Params:
        whole = self.whole(cohort)
        flat = jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(whole)], axis=1)
        gram = self.gram(flat)
        squares = gram.diagonal()
        real = (cohort.weight > 0) & (squares < _TOO_LARGE)
        count = real.sum()
        places = jnp.arange(len(real))
        fake = share_of(self.config["server.trim"], count)
        others = real[:, None] & real[None] & (places[:, None] != places[None])
        distances = jnp.where(others, squares[:, None] + squares[None] - 2 * gram, jnp.inf)
        nearest = places[None] < jnp.minimum(jnp.maximum(count - fake - 2, 1), count - 1)
        scores = jnp.where(real, jnp.where(nearest, jnp.sort(distances, axis=1, stable=False), 0).sum(axis=1), jnp.inf)
        chosen = real & (jnp.argsort(jnp.lexsort((cohort.user, scores))) < (self.config["server.keep"] or count - fake))
        shares = chosen / jnp.maximum(chosen.sum(), 1)
        return jax.tree.map(lambda x: jnp.tensordot(shares, jnp.nan_to_num(x, posinf=0, neginf=0), 1), whole)

    def memory(self, cohort: float, rows: float, row_bytes: float, whole_bytes: float) -> float:
        return super().memory(cohort, rows, row_bytes, whole_bytes) + 3 * cohort * whole_bytes + 16 * cohort**2
