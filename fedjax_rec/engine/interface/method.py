"""What a method tells the engine."""

from typing import Any, ClassVar

import jax
import optax
import scipy
from jax import Array
from jax.typing import ArrayLike

from fedjax_rec.key import Keys

from ..arrays import Params, factored, only
from ..keys import COPIES, OPTIMIZER, SAM, SERVER_STEP, STEPS, VECTORS, WEIGHING
from ..local.optimizers import adam_along, chosen_optimizer
from ..local.tasks import History, Implicit, Task
from .client import Client
from .contracts import check_shapes
from .parameter import Parameters
from .parts import Aggregator
from .server import Settings, server_optimizer
from .silo_preset import ON_SILOS

AFFINE: set[Any] = set()


class Method:
    """A federated method, written for one client. Subclass it and pass the class where a method's name goes.

    `config` maps dotted keys to values. Python may not branch on those that are traced: see `Key`.
    A parameter with a row for each item arrives as `[rows, ...]`, holding only the client's working set.
    Some of those rows are padding, which `client.real` marks. `fr.check` finds a result that depends on them.

    Attributes:
        name: what results call it.
        keys: a `Key` for each key of its own, beside those of the classes that it extends.
        takes: the names of the built-in keys that it reads. A key that a preset names is taken too.
        task: what a client trains on: `fr.tasks.Implicit`, `Star`, `NextItem` or `Ratings`.
        presets: values of keys, by the preset's name.
        mechanism_presets: changes to a preset under another `privacy.mechanism`, by the mechanism and then the preset.
        silo_presets: changes to a preset on data with silos, by the preset. A key that it does not take is left out.
        against_silos: why it cannot run on silos, if it cannot.
        space: what `fr.tune` searches by default, if not the learning rates and decays.
        uploads: whether clients upload anything.
        federated: False for a centralised reference, which has no traffic and no ε.
        without: keys that start so are refused, and stay as the preset has them.
        buffer: the private parameters that calibrate; at zero they do nothing.
        whole_table: whether `update` needs every item's row, and not only the sampled ones.
        tiled: whether it may run on tiles, which is faster. Then every sum over rows must go through `client.total`.
            A subclass inherits it only if it writes no optimiser, and no hook that sees rows, such as `update`.
        aggregator: one of its own, in place of `server.rule`.
        tracks_uploads: whether clients keep state that must add up to the server's, by way of `client.clipped`. Robust
            rules and error feedback would break that sum, and are refused.
        keeps_guarantee: whether clients' data reaches the server through the uploads alone. A class that has a `fit`
            must set it anew, and may do so only if each client's row depends on no other's.

    Examples:
        >>> class Biases(fr.Method):
        ...     def parameters(self):
        ...         return {"b": fr.Parameter(jax.nn.initializers.zeros, shared=True, rows="all")}
        ...
        ...     def score(self, params):
        ...         return params["b"]
        ...
        ...     def update(self, params, client):
        ...         local = client.train(params, {"b": self.optimizer(self.config["client.lr"])})
        ...         return local, {"b": local["b"] - params["b"]}
        >>> fr.run(Biases, data, rounds=5)
    """

    name: ClassVar[str] = "custom"
    source: ClassVar[str] = ""
    keys: ClassVar[Keys] = {}
    takes: ClassVar[tuple[str, ...]] = (*VECTORS, *OPTIMIZER, *STEPS, *SAM, *SERVER_STEP, *WEIGHING, *COPIES)
    task: ClassVar[type[Task]] = Implicit
    presets: ClassVar[dict[str, dict[str, Any]]] = {"tuned": {}}
    mechanism_presets: ClassVar[dict[str, dict[str, dict[str, Any]]]] = {}
    silo_presets: ClassVar[dict[str, dict[str, Any]]] = {"tuned": ON_SILOS}
    against_silos: ClassVar[str] = ""
    space: ClassVar[dict[str, Any]] = {}
    uploads: ClassVar[bool] = True
    federated: ClassVar[bool] = True
    without: ClassVar[tuple[str, ...]] = ()
    buffer: ClassVar[tuple[str, ...]] = ()
    whole_table: ClassVar[bool] = False
    tiled: ClassVar[bool] = False
    row_hooks: ClassVar[tuple[str, ...]] = (
        *("score", "download", "update", "statistics", "encode", "measure", "reported_loss", "extra_rows"),
        *("personalise", "optimizer", "optimizer_along", "user_optimizer", "shared_optimizers", "private_optimizers"),
    )
    aggregator: ClassVar[type[Aggregator] | None] = None
    tracks_uploads: ClassVar[bool] = False
    keeps_guarantee: ClassVar[bool] = True

    def __init__(self, config: Settings) -> None:
        self.config = config

    # The steps of a round. Every method writes the first three.

    def parameters(self) -> Parameters:
        """Each parameter, and where it lives."""
        raise NotImplementedError

    def score(self, params: Params) -> Array:
        """The `[rows]` logits of the item rows in `params`. A row's score may not depend on other rows."""
        raise NotImplementedError

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        """One client's round: its new parameters, and its upload, with an entry for each of `messages`."""
        raise NotImplementedError

    def server_update(self, shared: Params, state: Any, aggregate: Params) -> tuple[Params, Any]:
        """The server's new parameters and state, from the mean upload or what `server.rule` gives in its place.

        By default `server.optimizer` steps on minus that mean. A parameter that is not `trained` has it added.
        """
        trained = only(stepped_names(self), shared)
        check_shapes("The aggregate", aggregate, trained, others=True)
        gradient = optax.tree.scale(-1, only(trained, aggregate))
        steps, state = server_optimizer(self.config).update(gradient, state, trained)
        steps = only(shared, aggregate) | steps
        return shared | {name: optax.apply_updates(shared[name], step) for name, step in steps.items()}, state

    # What travels, and what the server keeps.

    def messages(self) -> Parameters:
        """The shape of each part of an upload. By default a client sends a change to each shared parameter."""
        return {name: x for name, x in self.parameters().items() if x.shared and x.sent and not x.per_client}

    def statistics(self, client: Client) -> Params:
        """Messages that need no training, such as counts. They join the upload that `update` returns."""
        return {}

    def broadcast(self, shared: Params) -> Params:
        """What the server sends to every client, computed once a round: the shared parameters, and perhaps more.

        Here and in `server_update`, `shared` also has the whole of each parameter that is `given`.
        """
        return shared

    def download(self, sent: Params, record: Params) -> Params:
        """What one client receives, from the broadcast and its own entry of each `per_client` parameter."""
        return sent | record

    def extra_rows(self, client: Client) -> ArrayLike:
        """A fixed number of items whose rows join the working set, at its end unless they are in it already."""
        return ()  # type: ignore[return-value]

    def server_state(self, shared: Params) -> Any:
        """What the server keeps from round to round beside its parameters: by default, its optimiser's state."""
        return server_optimizer(self.config).init(only(stepped_names(self), shared))

    # Private parameters that follow from the history.

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        """What takes the place of p in `score`, under a task that reads the history.

        Under `NextItem` it gives `[steps, ...]`, where a step's query may not depend on later rows. Under `Star`
        it gives one query. `key` is for dropout, and is None outside training.
        """
        raise NotImplementedError

    def personalise(self, params: Params, client: Client) -> Params:
        """Private parameters to score one client with, in place of its stored ones. They may not have rows.

        It may give a vector p that `parameters` does not declare, and which is then never stored.

        `params` has the server's newest parameters, on the rows of the client's history.
        """
        return {}

    def fit(self, train: "scipy.sparse.csr_array") -> Params:
        """Private parameters, `[clients, ...]`, that start from a computation on the host and not from `init`.

        `train` is the `[clients, items]` matrix of training interactions. Here `config` has no traced keys.
        If `client.half_life` is among the others, the entries are its weights.
        """
        return {}

    def refit(self, train: "scipy.sparse.csr_array", histories: "scipy.sparse.csr_array") -> Params:
        """What `fit` gives clients with other `histories`, for `recommend`.

        By default the same users are fitted again, and someone new joins those of `train`.
        """
        if histories.shape == train.shape:
            return self.fit(histories)
        fitted = self.fit(scipy.sparse.vstack([train, histories], format="csr"))
        return jax.tree.map(lambda x: x[train.shape[0] :], fitted)

    # What a run checks and reports.

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together. Here every value of `config` is a plain Python value."""

    @factored
    def reported_loss(self, params: Params, client: Client) -> Array:
        """One client's entry in the history's `loss`, after `update`."""
        return client.loss(params)

    def measure(self, params: Params, client: Client) -> Params:
        """Scalars taken after `update`. Their means over the cohort land in the history."""
        return {}

    def measure_server(self, before: Params, after: Params) -> Params:
        """Scalars for the history, from the shared parameters before and after the server's step."""
        return {}

    def upload_rates(self) -> dict[str, ArrayLike]:
        """About how many times minus its gradient each trained message is."""
        return dict.fromkeys(self.messages(), self.config["client.lr"] * self.config["client.epochs"])

    # Optimisers for `update` to use.

    def optimizer(self, rate: ArrayLike, weight_decay: ArrayLike | None = None) -> optax.GradientTransformation:
        """The optimiser of `client.optimizer` at this learning rate, with `weight_decay`·θ added to the gradient."""
        config = self.config
        return chosen_optimizer(
            config["client.optimizer"], rate, weight_decay, config["client.lr"], config["engine.static_loops"]
        )

    def optimizer_along(self, rate: ArrayLike, vector: Array) -> optax.GradientTransformation:
        """A faster form of `optimizer`, for item embeddings whose gradients are all multiples of `vector`."""
        fast = self.config["client.optimizer"] == "adam" and not self.config["engine.static_loops"]
        return adam_along(rate, vector) if fast else self.optimizer(rate)


def stepped_names(method: Method) -> list[str]:
    """The shared parameters that clients train and upload, and on which the server's optimiser steps."""
    messages = method.messages()
    return [name for name, x in method.parameters().items() if x.shared and x.trained and name in messages]


def affine(score: Any) -> Any:
    """Marks a `score` that, with the dot product as its model, is affine in the shared rows.

    The catalogue is then ranked in blocks. A subclass that writes its own `score` is not marked.
    """
    AFFINE.add(score)
    return score
