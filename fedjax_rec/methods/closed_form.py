"""The centralised references that need no gradient: popularity and EASE."""

import inspect
from dataclasses import replace

import numpy as np
import scipy
from jax import Array

from fedjax_rec.engine import RECENCY, Client, Implicit, Method, Parameter, Parameters, Params, affine
from fedjax_rec.key import Key


class _Unkeyed(Implicit):
    """Its samples serve only to report a loss, so no key changes them."""

    keys = {}


class _Reference(Method):
    """A centralised method whose one parameter holds its `scores`."""

    federated = False
    takes = ()
    task = _Unkeyed

    @affine
    def score(self, params: Params) -> Array:
        return params["scores"]

    def reported_loss(self, params: Params, client: Client) -> Array:
        return client.counts @ (params["scores"] - client.positive) ** 2 / client.counts.sum()


class Popularity(_Reference):
    """An item's score is the share of users who have it in their training history."""

    name = "popularity"
    source = "reference: an item's number of training interactions"
    presets = {"paper": {"rounds": 1}, "tuned": {"rounds": 1}}

    def parameters(self) -> Parameters:
        return {"scores": Parameter(shared=True, rows="all", trained=False)}

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        return params, {"scores": 1.0 * (client.positive & (client.round == 0))}


class EASE(_Reference):
    """Steck, "Embarrassingly Shallow Autoencoders for Sparse Data", WWW 2019.

    The scores are XB, where B = I - P/diag(P) and P = (XᵀX + λI)⁻¹, for the training matrix X.
    Recency weighs the X in front, and leaves B as it is.
    """

    name = "ease"
    source = "reference: EASE, WWW 2019"
    uploads = False
    space = {"ease.l2": (3.0, 10_000.0, "log")}
    keys = {
        "ease.l2": Key(250.0, "the ridge penalty λ", positive=True, traced=False),
        "client.half_life": replace(RECENCY["client.half_life"], traced=False),
    }
    presets = {"paper": {"rounds": 1, "ease.l2": 500}, "tuned": {"rounds": 1, "ease.l2": 250}}

    def parameters(self) -> Parameters:
        return {"scores": Parameter(rows="all", trained=False)}

    def fit(self, train: "scipy.sparse.csr_array") -> Params:
        return self.refit(train, train)

    def refit(self, train: "scipy.sparse.csr_array", histories: "scipy.sparse.csr_array") -> Params:
        H = histories.astype(np.float32)
        l2 = self.config["ease.l2"]
        X = (train > 0).astype(np.float32)
        if X.shape[1] <= X.shape[0]:
            P = _ridge_inverse(X.T @ X, l2)
            HP = H @ P
            diagonal = P.diagonal()
        else:  # by Woodbury's identity, with the smaller inverse
            HP = (X.T @ _ridge_inverse(X @ X.T, l2)).T  # so far, XP
            diagonal = (1 - X.multiply(HP).sum(axis=0)) / l2
            if histories is not train or self.config["client.half_life"]:
                HP = (H @ X.T).toarray() @ HP / -l2
                HP[H.nonzero()] += H[H.nonzero()] / l2
        HP /= -diagonal
        HP[H.nonzero()] += H[H.nonzero()]
        return {"scores": HP}

    def update(self, params: Params, client: Client) -> tuple[Params, Params]:
        return params, {}


def _ridge_inverse(gram: "scipy.sparse.csr_array", l2: float) -> np.ndarray:
    dense = gram.toarray()
    dense[np.diag_indices_from(dense)] += l2
    # Cholesky's method takes half the time, and SciPy offers it here from 1.17.
    known = {"assume_a": "pos"} if "assume_a" in inspect.signature(scipy.linalg.inv).parameters else {}
    return scipy.linalg.inv(dense, overwrite_a=True, **known)
