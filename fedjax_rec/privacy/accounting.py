"""The ε of a run, and what it means."""

from collections.abc import Mapping
from typing import Any

_WEAK_EPSILON = 10


def laplace_epsilon(clip: float, noise: float) -> float | None:
    """ε = 2C/λ for one upload, between any two histories. None without both a clip and noise."""
    return 2 * clip / noise if clip > 0 and noise > 0 else None


def noise_scale(config: Mapping[str, Any]) -> float:
    """λ, whether the configuration gives it directly or as a budget."""
    if "privacy.epsilon" in config:
        return 2 * config["privacy.clip"] / config["privacy.epsilon"]
    return config.get("privacy.noise", 0.0)


def account(config: Mapping[str, Any], most_rounds: int, federated: bool = True) -> dict[str, Any]:
    """The `privacy` object of a result. `most_rounds` is the most rounds that any client took part in."""
    noise = noise_scale(config)
    epsilon = config.get("privacy.epsilon") or laplace_epsilon(config.get("privacy.clip", 0), noise)
    total = None if epsilon is None else epsilon * most_rounds
    if not federated:
        statement = "No privacy guarantee: a centralised reference sees all the training data."
    elif "privacy.clip" not in config:
        statement = "No ε: this method uploads nothing."
    elif noise == 0:
        statement = "No privacy guarantee: uploads carry no noise, and show each client's history."
    elif epsilon is None or total is None:
        statement = "No privacy guarantee: uploads carry noise but are not clipped."
    else:
        statement = f"Laplace LDP for a client's whole history: ε = {epsilon:,.8g} a round, {total:,.8g} in all."
        if total > _WEAK_EPSILON:
            statement += " So large an ε is no real guarantee."
        statement += " Metrics, and the choice of the best round, lie outside it."
    return {"epsilon_per_round": epsilon, "epsilon_total": total, "statement": statement}
