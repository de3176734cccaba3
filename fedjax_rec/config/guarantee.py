"""Whether a run with noise has an ε. This is the one place that decides, from what its code and keys declare."""

from collections.abc import Sequence

from fedjax_rec.engine.interface.method import Method
from fedjax_rec.engine.interface.parts import vouched_for
from fedjax_rec.engine.network import SHARE, TARGET
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.key import Settings


def breach(layout: Layout, keys: Settings, automatic: Sequence[str], stopped_early: bool) -> str | None:
    """How clients' data reaches the result around the noise, if it does. `automatic` are the keys that are "auto"."""
    if reason := _of_method(layout.method):
        return reason
    attack = layout.attack if SHARE(keys) > 0 else None
    if attack and not attack.width:
        return f"the fake clients of {keys['attack.name']} train on copies of honest histories"
    for part in (*layout.transforms, layout.aggregator, attack):
        if part and not vouched_for(part):
            return f"{part.name} does not set keeps_guarantee"
    if automatic:
        return f"{' and '.join(f'{key}=auto' for key in automatic)} chose on the raw validation items"
    if "privacy.epsilon_total" in keys and (keys["eval.patience"] or stopped_early):
        return f"{'eval.patience' if keys['eval.patience'] else 'a callback'} chose the last round by raw metrics"
    return None


def public_facts(layout: Layout, keys: Settings, chooses_round: bool) -> str:
    """The sentence on what an ε does not cover."""
    facts = ["Metrics", "the history"]
    if layout.attack and layout.attack.width and SHARE(keys) > 0 and not TARGET(keys):
        facts.append("which item the attack aims at")
    if chooses_round:
        facts.append("the choice of the best round")
    return f"{', '.join(facts[:-1])} and {facts[-1]} lie outside the guarantee."


def _of_method(method: Method) -> str | None:
    """A `fit` voids it, unless its own class or a subclass vouches for it."""
    if not method.keeps_guarantee:
        return f"{method.name} sets keeps_guarantee to False"
    for owner in type(method).__mro__:
        if "keeps_guarantee" in vars(owner):
            break
        if "fit" in vars(owner):
            return f"{owner.__name__}.fit reads everyone's raw data, and its class does not set keeps_guarantee"
    return None
