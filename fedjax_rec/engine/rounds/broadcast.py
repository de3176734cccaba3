"""What the server sends, and what each client downloads of it."""

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import Params, for_each, only, take
from ..interface import Part, Server, Settings
from ..plans.given import OF_SILOS, SILO_OF, for_client
from ..plans.plan import Plan


class Broadcast:
    """The method's `broadcast` of some shared parameters, computed once for all clients."""

    def __init__(self, plan: Plan, shared: Params) -> None:
        self.sent = plan.broadcast(shared)
        self._plan = plan
        self._records = only(plan.storage.records, shared)

    def download(self, user: Array, ids: Array | None = None) -> Params:
        """What one client receives. Its tables hold the rows `ids`, or else all."""
        plan = self._plan
        received = plan.method.download(self._rows(user, ids), plan.storage.rows_of(self._records, ids, user))
        given = {name: for_client(source, plan.given[source], user, ids) for name, source in plan.storage.given.items()}
        return received | given | self._of_silo(user, ids)

    def _of_silo(self, user: Array, ids: Array | None) -> Params:
        given = self._plan.given
        return self._plan.storage.rows_of(given[OF_SILOS], ids, take(given[SILO_OF], user)) if OF_SILOS in given else {}

    def _rows(self, user: Array, ids: Array | None) -> Params:
        return self._plan.storage.rows_of(self.sent, ids)


class LateBroadcast(Broadcast):
    """Under `network.delay`, each client gets the broadcast of one of the last rounds."""

    def __init__(self, plan: Plan, server: Server) -> None:
        super().__init__(plan, server.shared)
        self._lag = server.lag
        self._sent_lately = jax.vmap(plan.broadcast)(_latest_first(server))

    def _rows(self, user: Array, ids: Array | None) -> Params:
        return self._plan.storage.rows_of(self._sent_lately, ids, self._lag(user))


class Delay(Part):
    """It keeps the shared parameters of the last `network.delay` rounds, the latest first."""

    entry = "network.delay"

    def __init__(self, config: Settings, plan: Plan) -> None:
        super().__init__(config)
        self._names = plan.storage.shared

    def init(self) -> Params:
        return for_each(self.server.delay, only(self._names, self.server.shared))

    def update(self, sums: Params) -> Params:
        return jax.tree.map(lambda x: x[:-1], _latest_first(self.server))


def broadcast(plan: Plan, server: Server) -> Broadcast:
    """What the clients of this round train on."""
    return LateBroadcast(plan, server) if server.delay else Broadcast(plan, server.shared)


def _latest_first(server: Server) -> Params:
    past = server.kept[Delay.entry]
    return jax.tree.map(lambda now, before: jnp.concatenate([now[None], before]), only(past, server.shared), past)
