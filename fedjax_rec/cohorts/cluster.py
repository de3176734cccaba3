"""Cohorts that draw from every cluster of clients, as in FedFast (KDD 2020) and PerFedRec (CIKM 2022)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_rec.aggregators.by_cluster import CLUSTER_COUNT, NO_CLUSTER, moved_centres, nearest
from fedjax_rec.engine import Clients, Cohort, Parameters, Params, take
from fedjax_rec.engine.arrays import running_count
from fedjax_rec.key import Key

_MEMORY = 0.5  # the share of a cluster's sums that is left after a round
_EMPTY = 0.2  # of a client


class Cluster(Cohort):
    """Draw uniformly within each cluster. Those who have no cluster yet get their share of the population.

    If the server holds a `cluster` for each client, those are the clusters. Otherwise a client reports its vector p
    and joins the nearest centre, and each centre follows the mean of the vectors that lately joined it.
    """

    name = "cohort.rule=cluster"
    keys = CLUSTER_COUNT | {
        "cohort.shares": Key(
            "equal",
            "under `cluster`: as many from each cluster; or half uniformly, and half by the size of a user's cluster",
            choices=("equal", "size"),
        )
    }

    def reports(self, parameters: Parameters) -> tuple[str, ...]:
        return () if "cluster" in parameters and parameters["cluster"].per_client else ("p",)

    def blank(self, report: Params) -> Params:
        return {"cluster": jnp.int32(NO_CLUSTER)}

    def server_state(self, report: Params) -> Any:
        if not report:
            return ()
        count = self.config["cluster.count"]
        vectors = jnp.zeros((count, report["p"].size))
        return {"centres": vectors, "sums": vectors, "members": jnp.zeros(count)}

    def hear(self, report: Params) -> tuple[Params, Params]:
        vector = report["p"].ravel()
        centres = self.state["centres"]
        # Until there are centres, random directions stand in for them.
        directions = jax.random.normal(self.server.key("first centres"), centres.shape, jnp.float32)
        first = jnp.argmax(directions @ vector).astype(jnp.int32)
        cluster = jnp.where(self.state["members"].any(), nearest(vector[None], centres)[0], first)
        joined = jax.nn.one_hot(cluster, len(centres))
        return {"cluster": cluster}, {"sums": jnp.outer(joined, vector), "members": joined}

    def server_update(self, sums: Params) -> Any:
        if not sums:
            return ()
        totals = {name: _MEMORY * self.state[name] + x for name, x in sums.items()}
        members = jnp.where(totals["members"] > _EMPTY, totals["members"], 0)
        state = totals | {"centres": moved_centres(totals["sums"], members, self.server.key("centres"))}
        return jax.tree.map(lambda new, old: jnp.where(sums["members"].any(), new, old), state, self.state)

    def choose(self, clients: Clients) -> Array:
        cluster = clients.notes["cluster"] if clients.notes else take(self.server.shared["cluster"], clients.number)
        groups = jnp.arange(NO_CLUSTER, self.config["cluster.count"])
        members = (cluster[None] == groups[:, None]) & clients.present[None]
        turns = jax.vmap(running_count)(members)
        # The n-th of a group comes when the cohort has grown to n over the group's share.
        times = (turns - 0.5) / jnp.maximum(self._shares(turns[:, -1]), 1e-30)[:, None]
        return -take(times, (cluster - NO_CLUSTER, jnp.arange(len(cluster))))

    def _shares(self, sizes: Array) -> Array:
        """Of the cohort. The first is that of the clients with no cluster."""
        parts = _in_proportion(sizes)
        clustered = parts[1:]
        if self.config["cohort.shares"] == "equal":
            shares = _in_proportion(1.0 * (clustered > 0))
        else:
            shares = (_in_proportion(clustered) + _in_proportion(clustered**2)) / 2
        return jnp.append(parts[0], clustered.sum() * shares)


def _in_proportion(weights: Array) -> Array:
    return weights / jnp.maximum(weights.sum(), 1e-30)
