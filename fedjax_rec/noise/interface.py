"""What a privacy mechanism tells the engine: its noise, its state and its ε."""

import math
from numbers import Real
from typing import Any, ClassVar

import scipy
from jax import Array

from fedjax_rec.errors import InputError
from fedjax_rec.key import Key, Keys, KeyValues

DELTA = {"privacy.delta": Key(1e-5, "δ of a mechanism that is not pure", least=1e-30, most=0.5, positive=True)}
BIT_SHARE = (
    0.25  # what the adaptive clip's bit spends: of the ε of a pure mechanism, and of the ratio of a Gaussian one
)
_WIDEST_SEARCH = 70  # for the logarithm of a ratio
# Each of these is right only for the hooks beside it, so a class that writes one of those does not inherit it.
_SHORTCUTS = {"pooled": {"perturb"}, "ratio": {"epsilon"}, "bit_noise": {"perturb", "epsilon"}}


class Mechanism:
    """The noise of a run, and the ε that it gives. Pass a subclass in the key `privacy.mechanism`.

    The engine clips each upload to `privacy.clip` before the noise. The run states the ε that `epsilon` claims, so test
    that claim: `fr.privacy.audit` gives a lower bound for a central mechanism. `self.config` has the keys' values.

    Attributes:
        local: whether each client perturbs its own upload, and the ε holds between any two histories. Otherwise the
            server perturbs the sum, and the ε holds for adding or removing one user.
        norm: `L2` or `L1`, the norm of the clip.
        pure: whether δ is 0. Otherwise the run has the key `privacy.delta`.
        keys: a `Key` for each key of its own.

    Examples:
        >>> class CentralLaplace(fr.privacy.Mechanism):
        ...     local, norm, pure = False, "L1", True
        ...
        ...     def perturb(self, key, values, scale, state):
        ...         return values + scale * jax.random.laplace(key, values.shape), state
        ...
        ...     def epsilon(self, ratio, rounds, delta):
        ...         return ratio * rounds
        >>> fr.run(data=data, config={"privacy.mechanism": CentralLaplace, "privacy.epsilon": 1}, rounds=3).privacy
    """

    local: ClassVar[bool] = True
    norm: ClassVar[str] = "L2"
    pure: ClassVar[bool] = False
    keys: ClassVar[Keys] = {}
    name: ClassVar[str] = ""  # of the built-in mechanism that it is or extends, whose presets it takes
    title: ClassVar[str] = ""
    preset: ClassVar[dict[str, Any]] = {}  # other keys' defaults under this mechanism

    def __init__(self, config: KeyValues) -> None:
        self.config = config

    def perturb(self, key: Array, values: Array, scale: Array, state: Any) -> tuple[Array, Any]:
        """The noisy `[numbers]` of one clipped upload or of the sum, and the new state. `scale` is `privacy.noise`."""
        raise InputError(f"{self.label} must write perturb(key, values, scale, state).")

    def epsilon(self, ratio: float, rounds: int, delta: float) -> float:
        """The ε of a client that takes part in so many `rounds`, where `ratio` is the clip over the noise's scale."""
        raise InputError(f"{self.label} must write epsilon(ratio, rounds, delta).")

    def init(self, numbers: int) -> Any:
        """Its state before the first round, for an upload of so many `numbers`: a pytree of arrays.

        Each client keeps its own if the mechanism is local, and otherwise the server keeps it. Checkpoints hold it.
        """
        return ()

    def pooled(self, key: Array, shape: tuple[int, ...], clients: Array) -> Array:
        """For additive local noise: the sum of so many clients' draws at scale 1. With it, a round is far faster."""
        raise NotImplementedError

    def ratio(self, epsilon: float, rounds: int, delta: float) -> float:
        """The inverse of `epsilon`, which turns a budget into a scale. By default it is found numerically."""

        def excess(log_ratio: float) -> float:
            return self.claim(math.exp(log_ratio), rounds, delta) - epsilon

        step = 1 if excess(0) < 0 else -1
        for end in range(step, step * _WIDEST_SEARCH, step):
            if step * excess(end) >= 0:
                return math.exp(scipy.optimize.brentq(excess, end - step, end, xtol=1e-14))
        raise InputError(f"No scale of noise gives {self.label} an ε of {epsilon:g}. Its epsilon must rise with ratio.")

    def check(self) -> None:
        """Raise `InputError` if the keys do not go together."""

    # The rest is for the engine and the built-in mechanisms.

    def chosen(self) -> dict[str, float]:
        # The values of those of its keys that it chooses on the host, unless they are given.
        return {}

    def gain(self, stream: Any) -> Array | None:
        # What a client multiplies its upload by, when the rest of its noise is pooled.
        return None

    def bit_noise(self, key: Array, ratio: Array, clients: Array) -> Array:
        # The noise in the sum of the adaptive clip's bits of ±½. It spends `BIT_SHARE` of what an upload does.
        raise NotImplementedError

    @property
    def built_in(self) -> bool:
        return type(self).__module__.startswith("fedjax_rec.")

    @property
    def label(self) -> str:
        return self.name if self.built_in else type(self).__name__

    @property
    def has_state(self) -> bool:
        return type(self).init is not Mechanism.init

    def has(self, shortcut: str) -> bool:
        for owner in type(self).__mro__:
            if shortcut in vars(owner):
                return owner is not Mechanism
            if vars(owner).keys() & _SHORTCUTS[shortcut]:
                break
        return False

    def claim(self, ratio: float, rounds: int, delta: float) -> float:
        # `epsilon`, checked. A built-in one may be 0, where δ alone covers the run.
        if self.built_in:
            return self.epsilon(ratio, rounds, delta)
        rounds = max(rounds, 1)
        found: Any = self.epsilon(ratio, rounds, delta)
        number = found.item() if getattr(found, "ndim", None) == 0 else found
        if not (isinstance(number, Real) and 0 < float(number) < math.inf):
            raise InputError(
                f"{self.label}.epsilon({ratio:g}, {rounds}, {delta:g}) gave {found!r}, not a positive finite number."
            )
        return float(number)

    def terms(self) -> dict[str, str]:
        # What its ε means.
        if self.local:
            return {
                "threat_model": "The server sees each noisy upload and who sent it, and need not be trusted.",
                "neighbouring": "Neighbouring: any two histories of one client.",
            }
        return {
            "threat_model": "The server sees only the noisy sum and who took part, as under secure aggregation.",
            "neighbouring": "Neighbouring: one user's uploads added to the sums or removed; the cohorts and their size "
            "are public. For any two histories, as in a local ε, the sensitivity is twice as large.",
        }
