"""The theory's measures as probes: pass them to `fr.run` or `fr.build` as `probes=[...]`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from fedjax_rec.engine import Method, Params, Probe, Storage, Survey, Values, View, only, without
from fedjax_rec.errors import InputError

from .measures import SkewTerms, angle, loss_rise, ratio, ratio_summary, skew_terms, top_eigenvalue


def _row_squares(method: Method, a: Params, b: Params) -> Array:
    """‖aᵢ - bᵢ‖² for each item row of the shared parameters."""
    storage = Storage(method)
    gaps = [a[name] - b[name] for name in storage.tables if name in storage.trained(shared=True)]
    return jnp.sum(jnp.stack([jnp.einsum("r...,r...->r", gap, gap) for gap in gaps]), axis=0)


def _gap(view: View) -> tuple[Array, Array]:
    """‖δᵢ‖² for each row that the client trained, and ‖δ‖ over those rows and any other shared parameters."""
    squares = jnp.where(view.client.counts > 0, _row_squares(view.method, view.server, view.local), 0)
    storage = Storage(view.method)
    dense = [name for name in storage.trained(shared=True) if name not in storage.tables]
    rest = tree.norm(tree.sub(only(dense, view.server), only(dense, view.local)), squared=True) if dense else 0
    return squares, jnp.sqrt(view.client.total(squares @ jnp.ones_like(squares)) + rest)


def _need_a_shared_table(method: Method, measure: str) -> None:
    if not method.federated:
        raise InputError(f"{measure} does not apply to {method.name}: it is centralised, so no client has a copy.")
    if any(x.trained for x in method.parameters().values() if x.derived):
        raise InputError(f"{measure} does not apply to {method.name}: its clients train rows that the server derives.")
    storage = Storage(method)
    if set(storage.tables).isdisjoint(storage.trained(shared=True)):
        raise InputError(
            f"{measure} does not apply to {method.name}: its clients train no shared item table, "
            "so there is no gap between the server's and a client's."
        )


@dataclass(frozen=True)
class Skew(Probe):
    """The skew of the private parameters' gradient, with the buffer off; and what a buffer leaves of it.

    Examples:
        >>> fr.run("fedmf", data, rounds=3, probes=[fr.theory.Skew()]).history["skew_mean"]
    """

    tiled = True

    def check(self, method: Method) -> None:
        _need_a_shared_table(method, "Skew")
        if set(Storage(method).trained(shared=False)) <= set(method.buffer):
            raise InputError(f"Skew does not apply to {method.name}: it has no private parameter to be skewed.")

    def client_memory(self, history_rows: int) -> Values:
        return {"sum": jnp.zeros(())}

    def look(self, view: View, memory: Values) -> tuple[Values, Values]:
        storage = Storage(view.method)
        client = view.client
        buffer = only(view.method.buffer, view.local)
        p = without(buffer, only(storage.trained(shared=False), view.local))
        local, server = (only(storage.trained(shared=True), params) for params in (view.local, view.server))
        unbuffered = view.local | tree.zeros_like(buffer)

        def score(p: Params, shared: Params) -> Array:
            return client.scores(unbuffered | p | shared)

        def norm(x: Params) -> Array:
            return jnp.sqrt(client.squared_norm(x))

        terms = skew_terms(score, lambda scores: client.tile.once(client.loss_of_scores(scores)), p, local, server)
        terms = SkewTerms(*map(client.complete, terms))
        size = norm(terms.skew)
        _, gap = _gap(view)
        values = {
            "skew": size,
            "skew_relative": size / norm(terms.clean),
            "skew_angle": angle(terms.skew, terms.clean, norm),
            "skew_scaling": norm(terms.scaling),
            "skew_shift": norm(terms.shift),
            "skew_remainder": norm(terms.remainder),
            "skew_per_gap": jnp.where(gap > 0, size / gap, jnp.nan),
        }
        if buffer:
            at_server = client.grad(lambda p: client.loss(view.server | p), p)
            at_local = client.grad(lambda p: client.loss(view.local | p), p)
            values["skew_left"] = norm(tree.sub(at_server, terms.clean))
            values["skew_buffered"] = norm(tree.sub(at_server, at_local))
        return values, {"sum": memory["sum"] + size}

    def summarise(self, survey: Survey, memory: Values) -> tuple[Values, Values]:
        means, _ = super().summarise(survey, memory)
        means["skew_mean"] = means.pop("skew")
        return means | {
            "skew_relative": jnp.nanmedian(survey.clients("skew_relative")),
            "skew_per_gap": jnp.nanmax(survey.clients("skew_per_gap")),
            "skew_sum": jnp.nanmean(survey.remembered("sum")),
        }, memory


@dataclass(frozen=True)
class Gamma(Probe):
    """The gap δ between the server's table and each client's copy, and its ratio γ from round to round.

    A client that misses rounds is compared with the last round that it took part in.

    Examples:
        >>> fr.run("fedmf", data, rounds=3, probes=[fr.theory.Gamma()]).history["gamma_median"]
    """

    tiled = True

    def check(self, method: Method) -> None:
        _need_a_shared_table(method, "Gamma")
        if method.task.ordered:
            raise InputError(f"Gamma does not apply to {method.name}: its clients train other rows in each round.")

    def client_memory(self, history_rows: int) -> Values:
        unknown = jnp.full((), jnp.nan, float)
        return {"first": unknown, "gap": unknown, "rows": jnp.full(history_rows, unknown)}

    def server_memory(self, items: int) -> Values:
        return {"step": jnp.full(items, jnp.nan, float)}

    def look(self, view: View, memory: Values) -> tuple[Values, Values]:
        squares, gap = _gap(view)
        rows = jnp.where(view.client.positive, squares, 0)[: view.history_rows]
        seen = ~jnp.isnan(memory["gap"])
        values = {
            "gap": gap,
            "gamma": ratio(gap, memory["gap"]),
            "gamma_history": jnp.sqrt(ratio(*view.client.total((rows.sum(), memory["rows"].sum())))),
            "rows": jnp.where(seen, rows, jnp.nan),
            "rows_before": memory["rows"],
        }
        return values, {"first": jnp.where(seen, memory["first"], gap), "gap": gap, "rows": rows}

    def summarise(self, survey: Survey, memory: Values) -> tuple[Values, Values]:
        # On a row that a client did not train, its gap is the server's step.
        step = jnp.sqrt(_row_squares(survey.method, survey.after, survey.before))
        families = {
            "gamma": survey.clients("gamma"),
            "gamma_history": survey.clients("gamma_history"),
            "gamma_item": jnp.sqrt(ratio(survey.items("rows"), survey.items("rows_before"))),
            "gamma_untrained": ratio(step, memory["step"]),
        }
        scalars = {
            "gap_mean": jnp.nanmean(survey.clients("gap")),
            "gap_first": jnp.nanmean(survey.remembered("first")),
            "gap_untrained": step.mean(),
        }
        for family, ratios in families.items():
            scalars |= {f"{family}_{name}": value for name, value in ratio_summary(ratios).items()}
        return scalars, {"step": step}


@dataclass(frozen=True)
class Sharpness(Probe):
    """Each client's rise in loss at radius `rho`, and top eigenvalue, at the server's new parameters.

    Shared and private parameters are measured apart, in the rounds that are multiples of `every`.

    Attributes:
        rho: the radius of the rise.
        steps: of Lanczos's method.
        every: rounds between measurements.

    Examples:
        >>> fr.run("fedmf", data, rounds=2, probes=[fr.theory.Sharpness(every=1)]).history["rise_private"]
    """

    rho: float = 0.05
    steps: int = 20
    every: int = 10

    def check(self, method: Method) -> None:
        if not any(declared.trained for declared in method.parameters().values()):
            raise InputError(f"Sharpness does not apply to {method.name}: it takes no gradient steps.")
        if not (self.rho > 0 and self.steps >= 1 and self.every >= 1):
            raise InputError(f"{self} needs rho above 0, and steps and every of at least 1.")

    def look(self, view: View, memory: Values) -> tuple[Values, Values]:
        def loss(part: Params) -> Array:
            return view.client.loss(view.server | part)

        values = {}
        for side, shared in (("shared", True), ("private", False)):
            if part := only(Storage(view.method).trained(shared=shared), view.server):
                values[f"rise_{side}"] = loss_rise(loss, part, self.rho)
                values[f"eigenvalue_{side}"] = top_eigenvalue(loss, part, jax.random.key(0), self.steps)
        return values, memory
