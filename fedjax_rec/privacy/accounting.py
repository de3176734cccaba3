"""The ε of a run, and what it means.

The server knows who takes part, and a cohort has a fixed size, so no amplification by sampling is claimed.
"""

from collections.abc import Mapping
from typing import Any

from fedjax_rec.privacy.mechanisms import MECHANISMS, Mechanism

NOISE_KEYS = ("privacy.noise", "privacy.epsilon", "privacy.epsilon_total")  # each sets the others
_WEAK_EPSILON = 10


def laplace_epsilon(clip: float, noise: float) -> float | None:
    """ε = 2C/λ for one upload, between any two histories. None without both a clip and noise."""
    return 2 * clip / noise if clip > 0 and noise > 0 else None


def mechanism_of(config: Mapping[str, Any]) -> Mechanism:
    return MECHANISMS[config.get("privacy.mechanism", "laplace")]


def noise_scale(config: Mapping[str, Any], most_rounds: int) -> float:
    """λ or σ, whether the configuration gives it directly or as a budget."""
    mechanism = mechanism_of(config)
    for key, rounds in (("privacy.epsilon", 1), ("privacy.epsilon_total", most_rounds)):
        if key in config:
            ratio = mechanism.ratio(config[key], rounds, config.get("privacy.delta", 0))
            return mechanism.span * config["privacy.clip"] / ratio
    return config.get("privacy.noise", 0.0)


def account(config: Mapping[str, Any], noise: float, most_rounds: int, federated: bool = True) -> dict[str, Any]:
    """The `privacy` object of a result. `most_rounds` is the most rounds that any client took part in."""
    mechanism, clip, delta = mechanism_of(config), config.get("privacy.clip"), config.get("privacy.delta", 0.0)
    if not federated:
        return _none("No privacy guarantee: a centralised reference sees all the training data.")
    if clip is None:
        return _none("This method uploads nothing, so it needs no privacy guarantee.")
    if noise == 0:
        return _none("No privacy guarantee: uploads carry no noise, and show each client's history.")
    if clip == 0:
        return _none("No privacy guarantee: uploads carry noise but are not clipped.")

    # Ten digits hide the rounding of the way from a budget to the noise and back.
    one, total = (float(f"{mechanism.epsilon(mechanism.span * clip / noise, n, delta):.10g}") for n in (1, most_rounds))
    statement = [
        f"{mechanism.title} for all that a client sends: ε = {_text(one)} a round, {_text(total)} in all"
        + (f", at δ = {delta:g}." if delta else "."),
        *["So large an ε is no real guarantee."] * (total > _WEAK_EPSILON),
        mechanism.threat_model,
        mechanism.neighbouring,
        "Metrics, the history, and the choice of the best round lie outside the guarantee.",
    ]
    return {
        "epsilon_per_round": one,
        "epsilon_total": total,
        "delta": delta,
        "mechanism": config.get("privacy.mechanism", "laplace"),
        "noise": noise,
        "most_rounds": most_rounds,
        "threat_model": mechanism.threat_model,
        "neighbouring": mechanism.neighbouring,
        "statement": " ".join(statement),
    }


def _none(statement: str) -> dict[str, Any]:
    return {"epsilon_per_round": None, "epsilon_total": None, "statement": statement}


def _text(epsilon: float) -> str:
    return f"{epsilon:,.0f}" if 1e4 <= epsilon < 1e15 else f"{epsilon:,.5g}"
