"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018, with a softmax loss."""

import flax.linen as nn

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key
from fedjax_rec.models import SelfAttention

from .sequence import PAPER, PRESET, SequenceMethod, annealed, by_density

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
    keys = {
        "model.blocks": Key(1, "blocks of self-attention", least=1, most=64),
        "model.heads": Key(1, "heads of self-attention", least=1),
    }
    presets = {"paper": PAPER | {"model.blocks": 2}, "tuned": _TUNED}

    def check(self) -> None:
        if self.config["model.dim"] % self.config["model.heads"]:
            raise InputError(
                f"model.heads={self.config['model.heads']} must divide model.dim={self.config['model.dim']}."
            )

    def encoder(self) -> nn.Module:
        return SelfAttention(self.config["model.blocks"], self.config["model.heads"], self.config["model.dropout"])
