"""What a client holds, and what it trains on."""

from typing import Any, ClassVar

import numpy as np
from flax import struct

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, KeyValues

from ..arrays import Params, Stream
from .losses import LOSSES, CrossEntropy, Loss
from .negatives import Samples, draw_samples, history_samples


@struct.dataclass
class ClientData:
    """One client's data, or with a first axis on every leaf, many clients'. The engine only pads and slices it."""

    number: Any  # in the data set, which seeds the client's random numbers; -1 is padding
    size: Any  # the length of its history
    items: Any  # [longest], its history: sorted, and padded with the catalogue's size
    events: Params  # [longest, ...], a value for each of `items`
    own: Params  # anything else

    @property
    def longest(self) -> int:
        return self.items.shape[-1]


class Task:
    """What a client trains on. This plainest task has the client's history, and samples nothing."""

    keys: ClassVar[Keys] = {}
    negatives = 0  # for each positive

    def __init__(self, config: KeyValues) -> None:
        self.config = config

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together."""

    def width(self, longest: Any) -> Any:
        """The most rows that a history of this length can touch. It is the one place that knows."""
        return np.minimum(longest * (1 + self.negatives), self.config["items"])

    def draw(self, data: ClientData, stream: Stream, width: int) -> Samples:
        """One round's samples, in a working set of at least `self.width` rows."""
        return history_samples(data.items, data.size, self.config["items"], width)

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        return CrossEntropy(samples, data.longest, 0, 1.0, stream)


class Implicit(Task):
    """The history's items are positives, against negatives drawn uniformly from the other items."""

    keys = {
        "client.negatives": Key(4, "sampled negatives for each positive, drawn once a round", least=1, most=1000),
        "client.resample": Key(True, "false draws the same negatives and batches in every round"),
        "client.loss": Key(
            "bce", "the training loss: cross-entropy, pairwise, or a sampled softmax", choices=tuple(LOSSES)
        ),
        "client.negative_weight": Key(
            1.0, "beside a positive's 1: a negative's weight in `bce`, and that of all negatives in `softmax`"
        ),
    }

    def __init__(self, config: KeyValues) -> None:
        super().__init__(config)
        self.negatives = config["client.negatives"]

    def check(self) -> None:
        if self.config["client.loss"] == "bpr" and self.config["client.negative_weight"] != 1:
            raise InputError("client.negative_weight does not apply to client.loss=bpr. Set it to 1.")

    def draw(self, data: ClientData, stream: Stream, width: int) -> Samples:
        avoid = data.own.get("avoid")
        free = data.own.get("free")
        return draw_samples(stream, data.items, data.size, avoid, self.negatives, self.config["items"], width, free)

    def loss(self, data: ClientData, samples: Samples, stream: Stream) -> Loss:
        loss = LOSSES[self.config["client.loss"]]
        return loss(samples, data.longest, self.negatives, self.config["client.negative_weight"], stream)
