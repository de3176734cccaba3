"""The ε of a run, and what it means.

`sampling` is a client's chance of a round, if that is secret and so amplifies ε. Otherwise it is None.
"""

import math
from collections.abc import Mapping
from typing import Any

from fedjax_rec.errors import InputError
from fedjax_rec.key import KeyValues

from .amplification import RenyiSampledGaussian, SampledGaussian
from .interface import BIT_SHARE, Mechanism
from .mechanisms import MECHANISMS, CorrelatedGaussian

NOISE_KEYS = ("privacy.noise", "privacy.epsilon", "privacy.epsilon_total")  # each sets the others
_SMALLEST_NOISE = 1e-30  # well within float32
_LARGEST_NOISE = 1e30
DEFAULT_MECHANISM = "laplace"
WEAK_EPSILON = 10


def laplace_epsilon(clip: float, noise: float) -> float | None:
    """ε = 2C/λ for one upload, between any two histories. None without both a clip and noise.

    Args:
        clip: C, the bound on the L1 norm.
        noise: λ, the Laplace scale.

    Examples:
        >>> fr.privacy.laplace_epsilon(clip=1.5, noise=0.003)
    """
    return 2 * clip / noise if clip > 0 and noise > 0 else None


def has_noise(config: KeyValues) -> bool:
    return any(config.get(key) for key in NOISE_KEYS)


def mechanism_of(config: KeyValues) -> Mechanism:
    """In `config`, a user's mechanism is its class and not its label."""
    choice = config.get("privacy.mechanism", DEFAULT_MECHANISM)
    return (MECHANISMS[choice] if isinstance(choice, str) else choice)(config)


def _accountant(config: KeyValues, sampling: float | None) -> Mechanism:
    if not sampling:
        return mechanism_of(config)
    return RenyiSampledGaussian(sampling) if config.get("privacy.accountant") == "rdp" else SampledGaussian(sampling)


def _with_bit(config: KeyValues) -> tuple[float, float]:
    """The factors by which adaptive clipping's bit raises the ratio, and ε."""
    if not config.get("privacy.clip_quantile"):
        return 1, 1
    return (1, 1 + BIT_SHARE) if mechanism_of(config).pure else (math.hypot(1, BIT_SHARE), 1)


def noise_scale(config: KeyValues, most_rounds: int, sampling: float | None = None) -> float:
    """λ or σ, whether the configuration gives it directly or as a budget."""
    mechanism = _accountant(config, sampling)
    for key, rounds in (("privacy.epsilon", 1), ("privacy.epsilon_total", most_rounds)):
        if key in config:
            of_ratio, of_epsilon = _with_bit(config)
            inverse = type(mechanism).ratio if mechanism.has("ratio") else Mechanism.ratio
            ratio = inverse(mechanism, config[key] / of_epsilon, rounds, config.get("privacy.delta", 0)) / of_ratio
            return config["privacy.clip"] / ratio
    return config.get("privacy.noise", 0.0)


def signal(config: KeyValues, clients: int, amplified: bool) -> float:
    """About how many deviations of its noise the whole run's sum would have, if all clients sent the same clip."""
    mechanism = mechanism_of(config)
    rounds = config["rounds"]
    ratio = config["privacy.clip"] / noise_scale(config, rounds) or math.inf  # with no clip, nothing is known
    if isinstance(mechanism, CorrelatedGaussian):
        return clients * ratio * mechanism.sensitivity(rounds)
    share = 1 if amplified else config["participation"]
    return (math.sqrt(clients) if mechanism.local else clients) * ratio * math.sqrt(rounds * share)


def check_noise(config: KeyValues) -> None:
    budget = next((key for key in NOISE_KEYS[1:] if key in config), None)
    if not config.get("privacy.clip"):
        if budget:
            raise InputError(f"{budget} needs a bound on uploads: set privacy.clip, or set privacy.noise instead.")
        if config.get("privacy.clip_quantile"):
            raise InputError("privacy.clip_quantile needs a clip to start from: set privacy.clip.")
    mechanism = mechanism_of(config)
    _check_mechanism(mechanism, config)
    noise = noise_scale(config, config["rounds"])
    if (noise > 0 or budget) and not _SMALLEST_NOISE <= noise <= _LARGEST_NOISE:
        raise InputError(f"{budget or 'privacy.noise'} gives a noise scale of {noise:.3g}, which float32 cannot carry.")
    if noise > 0 and config["privacy.clip"] and not mechanism.built_in:  # so that a bad ε shows before the training
        account(config, noise, config["rounds"])


def _check_mechanism(mechanism: Mechanism, config: KeyValues) -> None:
    if mechanism.norm not in ("L1", "L2"):
        raise InputError(f"{mechanism.label}.norm must be 'L1' or 'L2', not {mechanism.norm!r}.")
    if config.get("privacy.clip_quantile") and not mechanism.has("bit_noise"):
        raise InputError(
            f"The ε of {mechanism.label} does not cover an adaptive clip. Set privacy.clip_quantile=0, and choose "
            "privacy.clip yourself."
        )
    mechanism.check()


def account(
    config: KeyValues,
    noise: float,
    most_rounds: int,
    federated: bool = True,
    void: str | None = None,
    outside: str = "",
    sampling: float | None = None,
    silos: bool = False,
) -> dict[str, Any]:
    """The `privacy` object of a result. `most_rounds` is the most rounds that any client took part in.

    `void` is why the noise gives no guarantee, if it does not. `outside` says what an ε does not cover.
    """
    mechanism = _accountant(config, sampling)
    clip = config.get("privacy.clip")
    delta = config.get("privacy.delta", 0.0)
    if not federated:
        return _none("No privacy guarantee: a centralised reference sees all the training data.")
    if clip is None:
        return _none("This method uploads nothing, so it needs no privacy guarantee.")
    if noise == 0:
        return _none("No privacy guarantee: uploads carry no noise, and show each client's history.")
    if clip == 0:
        return _none("No privacy guarantee: uploads carry noise but are not clipped.")
    if void:
        return _none(f"No privacy guarantee: uploads carry noise, but {void}.")

    # Ten digits hide the rounding of the way from a budget to the noise and back.
    of_ratio, of_epsilon = _with_bit(config)
    spent = (of_epsilon * mechanism.claim(of_ratio * clip / noise, n, delta) for n in (1, most_rounds))
    one, total = (float(f"{epsilon:.10g}") for epsilon in spent)
    privacy = {
        "epsilon_per_round": one,
        "epsilon_total": total,
        "delta": delta,
        "mechanism": mechanism.label,
        "noise": noise,
        "most_rounds": most_rounds,
        **{key.removeprefix("privacy."): value for key, value in mechanism.chosen().items()},
        **mechanism.terms(),
    }
    if silos:
        privacy |= {"protects": "silo", "neighbouring": f"{privacy['neighbouring']} Read a silo for each user."}
    if sampling:
        privacy["sampling"] = sampling
    return _stated(privacy, outside)


def _stated(privacy: dict[str, Any], outside: str) -> dict[str, Any]:
    sentences = brief_statement(privacy), privacy["threat_model"], privacy["neighbouring"], outside
    return privacy | {"statement": " ".join(sentences)}


def composed(earlier: Mapping[str, Any], own: dict[str, Any], outside: str) -> dict[str, Any]:
    """The `privacy` of a run that started from an `earlier` one's parameters. Their ε and their δ add up."""
    if own["epsilon_total"] is None:
        return own
    if earlier["epsilon_total"] is None:
        return _none("No privacy guarantee: uploads carry noise, but the run that gave the start has no ε.")
    if any(earlier.get(terms) != own[terms] for terms in ("threat_model", "neighbouring")):
        return _none("No privacy guarantee: the ε of the run that gave the start holds on other terms.")
    both = own | {
        "epsilon_per_round": max(earlier["epsilon_per_round"], own["epsilon_per_round"]),
        "epsilon_total": earlier["epsilon_total"] + own["epsilon_total"],
        "delta": earlier["delta"] + own["delta"],
        "epsilon_of_start": earlier["epsilon_total"],
    }
    return _stated(both, outside)


def brief_statement(privacy: Mapping[str, Any]) -> str:
    """The ε of a run that has one, without the guarantee's terms."""
    name = privacy["mechanism"]
    title = MECHANISMS[name].title if name in MECHANISMS else f"By its own account, {name} gives DP"
    total = privacy["epsilon_total"]
    spent = f"ε = {epsilon_text(privacy['epsilon_per_round'])} a round, {epsilon_text(total)} in all"
    at_delta = f", at δ = {privacy['delta']:g}" if privacy["delta"] else ""
    sentences = [f"{title} for all that a client sends: {spent}{at_delta}."]
    if privacy.get("protects") == "silo":
        sentences.append("A client is a silo, so the ε protects all of a silo's users together.")
    if earlier := privacy.get("epsilon_of_start"):
        sentences.append(f"Of that, the run that gave the start spent {epsilon_text(earlier)}.")
    if total > WEAK_EPSILON:
        sentences.append("So large an ε is no real guarantee.")
    if chance := privacy.get("sampling"):
        sentences.append(f"It is amplified at q = {chance:g}, which assumes secret sampling and a fixed denominator.")
    return " ".join(sentences)


def _none(statement: str) -> dict[str, Any]:
    return {"epsilon_per_round": None, "epsilon_total": None, "statement": statement}


def epsilon_text(epsilon: float) -> str:
    if not math.isfinite(epsilon):
        return "none"
    return f"{epsilon:,.0f}" if 1e4 <= epsilon < 1e15 else f"{epsilon:,.5g}"
