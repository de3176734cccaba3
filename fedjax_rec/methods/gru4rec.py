"""GRU4Rec: Hidasi et al., "Session-based Recommendations with Recurrent Neural Networks", ICLR 2016, with a softmax."""

import flax.linen as nn

from fedjax_rec.models import GRU

from .sequence import PAPER, PRESET, SequenceMethod, annealed, by_density


class GRU4Rec(SequenceMethod):
    """The query is the state of a GRU that has read the latest items' rows of Q."""

    name = "gru4rec"
    source = "GRU4Rec, ICLR 2016, with a softmax, federated"
    presets = {"paper": PAPER, "tuned": PRESET | annealed(1000, 1500) | {"model.dropout": by_density(0.4, 0.1)}}

    def encoder(self) -> nn.Module:
        return GRU(self.config["model.dropout"])
