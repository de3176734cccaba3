"""After FPMC: Rendle et al., "Factorizing Personalized Markov Chains for Next-Basket Recommendation", WWW 2010."""

import flax.linen as nn
from jax import Array

from fedjax_rec.engine import History, Parameter, Parameters, Params, affine
from fedjax_rec.models import DecayedSums

from .sequence import PRESET, SequenceMethod, annealed


class FPMC(SequenceMethod):
    """The query mixes decayed sums of the history's rows of a second table R. An item's score is q·p + b.

    The shortest half-life plays the paper's last item, and the longest its user's vector, so nothing is private.
    """

    name = "fpmc"
    source = "after FPMC, WWW 2010, with sums of the history in place of a user's vector"
    presets = dict.fromkeys(("paper", "tuned"), PRESET | annealed(700, 1500))

    def encoder(self) -> nn.Module:
        return DecayedSums(self.config["model.dropout"])

    def parameters(self) -> Parameters:
        declared = super().parameters()
        return declared | {"R": declared["Q"], "b": Parameter(shared=True, rows="all")}

    def encode(self, params: Params, history: History, key: Array | None) -> Array:
        return self.encoded(params["W"], history.rows["R"], key)

    @affine
    def score(self, params: Params) -> Array:
        return params["Q"] @ params["p"] + params["b"]
