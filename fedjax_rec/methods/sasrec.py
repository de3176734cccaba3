"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018, with a softmax loss."""

import flax.linen as nn

from fedjax_rec.models import SelfAttention

from .sequence import ATTENTION, PAPER, PRESET, SequenceMethod, annealed, by_density, check_heads

_TUNED = PRESET | {
    "model.blocks": by_density(1, 2, digits=0),
    "server.lr": by_density(0.004, 0.006, digits=4),
    "server.weight_decay": by_density(0.25, 0.1),
    **annealed(2000, 2500),
}


class SASRec(SequenceMethod):
    """The query is causal self-attention over the latest items' rows of Q."""

    name = "sasrec"
    source = "SASRec, ICDM 2018, with a softmax, federated"
    keys = ATTENTION
    presets = {"paper": PAPER | {"model.blocks": 2}, "tuned": _TUNED}

    def check(self) -> None:
        check_heads(self.config)

    def encoder(self) -> nn.Module:
        return SelfAttention(self.config["model.blocks"], self.config["model.heads"], self.config["model.dropout"])
