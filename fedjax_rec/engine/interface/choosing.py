"""Who takes part in a round, and which items are their negatives."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from ..arrays import Params, in_cohort, masked, only
from .contracts import check_shapes, pair
from .parameter import Parameters
from .parts import Outcome, Part, Tally, overrides
from .population import cohort_size
from .server import Streams


class Clients(NamedTuple):
    """What the server holds about its clients. Each field is `[clients, ...]`, in a new random order in each round.

    Attributes:
        number: each one's number in the data set.
        present: false for one who can never take part. Such a client is not chosen, whatever its priority.
        rounds: in how many rounds its upload has arrived.
        last_round: the latest round in which it took part, or -1.
        notes: what the rule's `hear` made of its latest report.

    Examples:
        >>> def unheard_first(clients):
        ...     return clients.rounds == 0
    """

    number: Array
    present: Array
    rounds: Array
    last_round: Array
    notes: Params


class Cohort(Part):
    """Who takes part in a round. Name a rule, or pass a subclass, in the key `cohort.rule`.

    A rule sees only what the server holds: `self.server`, and the `Clients`. It keeps the guarantee if it has no
    `reports`, and reads no client's data in another way.

    Examples:
        >>> class LongestWaiting(fr.Cohort):
        ...     def choose(self, clients):
        ...         return -clients.last_round
        >>> fr.run("fedmf", data, {"cohort.rule": LongestWaiting, "participation": 0.2}, rounds=5)
    """

    secret: ClassVar[bool] = False  # whether the server knows neither who takes part, nor how many
    entry = "cohort.rule"
    tiled = True

    def choose(self, clients: Clients) -> Array:
        """A priority for each client. The `self.server.cohort` highest take part, and -inf never does.

        Of two that tie the earlier wins, so equal priorities give the uniform cohort.
        """
        raise NotImplementedError

    def reports(self, parameters: Parameters) -> tuple[str, ...]:
        """What a client sends beside its upload: `loss`, or names of the method's private `parameters`.

        A report is billed, and has no clip and no noise.
        """
        return ()

    def blank(self, report: Params) -> Params:
        """The notes on a client that has not been heard. Here and in `server_state`, `report` is one of zeros."""
        return report

    def hear(self, report: Params) -> tuple[Params, Params]:
        """The server's notes on the client that sent this report, and numbers to sum over the cohort."""
        return report, {}

    def server_state(self, report: Params) -> Any:
        """What else it keeps from round to round. It finds that in `self.state`."""
        return ()

    def server_update(self, sums: Params) -> Any:
        """The new state, from the sums of `hear`."""
        return self.state

    def init(self) -> Any:
        return self.server_state(tree.zeros_like(self.server.report))

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        # A report travels with the upload, and is lost with it. The server's notes are stored with the client.
        if not self.server.report:
            return {}, state
        report = only(self.server.report, outcome.params | {"loss": outcome.measures["loss"]})
        notes, sums = pair(f"{self.name}'s hear", self.hear(report), "its notes and its sums")
        before = only(self.blank(report), state)
        check_shapes(f"What {self.name}'s hear returns as its notes", notes, before)
        arrived = outcome.upload.weight > 0
        sums = jax.tree.map(lambda x: jnp.asarray(x, float), sums)
        return masked(arrived, sums), state | tree.where(arrived, notes, before)

    def update(self, sums: Any) -> Any:
        return self.server_update(sums)

    @property
    def has_priorities(self) -> bool:
        return overrides(self, "choose")

    def drawn(self, streams: Streams, numbers: Array) -> Array:
        # Without priorities, the seed alone decides, and each client has the chance `participation`.
        clients = self.config["clients"]
        return in_cohort(streams.cohort, numbers, cohort_size(self.config["participation"], clients), clients)


class Sampler(Part):
    """Which items are drawn as negatives. Name a sampler, or pass a subclass, in the key `client.sampler`.

    It keeps the guarantee unless it sets `needs_counts`, or reads clients' data in another way.

    Examples:
        >>> class LongRows(fr.Sampler):
        ...     def weights(self, counts):
        ...         return jnp.linalg.norm(self.server.shared["Q"], axis=1)
        >>> fr.run("fedmf", data, {"client.sampler": LongRows}, rounds=5)
    """

    needs_counts: ClassVar[bool] = False  # whether clients also send which items they have. That is billed
    entry = "client.sampler"
    enforced = tiled = True

    def weights(self, counts: Array | None) -> Array:
        """`[items]`, each one's chance but for a common factor. A client draws among those that it does not have.

        With `needs_counts`, `counts` is how often the server has heard of each item, in all rounds so far.
        """
        raise NotImplementedError

    def init(self) -> Any:
        return jnp.zeros(self.server.items) if self.needs_counts else ()

    def emit(self, outcome: Outcome, state: Params) -> tuple[Any, Params]:
        heard = outcome.client.positive & (outcome.upload.weight > 0)
        return Tally(outcome.client.ids, 1 * heard, self.server.items) if self.needs_counts else {}, state

    def update(self, sums: Any) -> Any:
        return self.state + sums if self.needs_counts else self.state

    @property
    def has_weights(self) -> bool:
        return overrides(self, "weights")
