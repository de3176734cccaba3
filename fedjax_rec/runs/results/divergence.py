"""Why a run diverged, as a record and in words."""

from dataclasses import dataclass, replace

from fedjax_rec.config import KEYS, Config
from fedjax_rec.data import Dataset
from fedjax_rec.engine import only
from fedjax_rec.key import Scaled

_STAGES = {
    "local": "{parameter} is not finite after the update of {whom}",
    "upload": "{parameter} is not finite in the upload of {whom}",
    "sent": "{parameter} is not finite after the upload transforms of {whom}",
    "loss": "the loss of {whom} is not finite",
    "server": "{parameter} is not finite after the server's step, though every upload was",
    "score": "a score is not finite, though every parameter is",
}


@dataclass(frozen=True)
class Divergence:
    """Where a run first had a number that is not finite.

    Attributes:
        round: as the history numbers it.
        stage: `local`, `upload`, `sent` or `loss` on a client; or else `server` or `score`.
        parameter: the names of what was not finite there.
        user: the id of the first such client. It is None for a fake client, or if the cause is no client.
        number: that client's number, for `sim.inspect`.
        clients: how many such clients there were.
        grew_to: the largest value before that, or None if values did not grow first.
    """

    round: int
    stage: str
    parameter: str
    grew_to: float | None
    user: str | None = None
    number: int | None = None
    clients: int = 0


def describe_divergence(found: Divergence | None, round: int, config: Config, data: Dataset) -> str:
    if found is None:
        return f"Diverged in round {round}: a number is not finite. A single run with these keys names the cause."
    kind = "silo" if config.bind(data).on_silos else "user"
    whom = "a fake client" if found.user is None else f"{kind} {found.user!r}"
    if found.clients > 1:
        whom += f" (and of {found.clients - 1:,} more)"
    cause = f"Diverged in round {found.round}: {_STAGES[found.stage].format(parameter=found.parameter, whom=whom)}."
    if found.grew_to is not None:
        return f"{cause} Values grew first, to {found.grew_to:.1e}. Lower {_rates(config, data)}."
    hint = "Values did not grow first, so look for a root, a logarithm or a division that is given 0 or less."
    if found.user is not None:
        hint += f" In Python, result.sim.inspect(result.last_finite, {found.number}) runs that update eagerly."
    return f"{cause} {hint}"


def _rates(config: Config, data: Dataset) -> str:
    """The learning rates that are above the preset's, or else all of them."""
    preset = config.preset
    scaled = {key: x for key, x in preset.items() if isinstance(x, Scaled)}
    preset = preset | only(scaled, replace(config, scaled=scaled).sized(data).values)
    rates = [
        key for key, x in config.values.items() if key.endswith((".lr", "lr_scale")) and isinstance(x, float) and x
    ]
    raised = [key for key in rates if config[key] > preset.get(key, KEYS[key].default if key in KEYS else 0)]
    return " or ".join(f"{key} (now {config[key]:g})" for key in raised or rates) or "the steps"
