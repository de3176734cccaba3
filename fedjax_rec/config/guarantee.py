"""Whether a run with noise has an ε. This is the one place that decides, from what its code and keys declare."""

from collections.abc import Collection
from typing import Any

from fedjax_rec.attacks.attack import fakes_in
from fedjax_rec.data import Dataset
from fedjax_rec.data.ratings import one_user_sets_range
from fedjax_rec.engine import Method, Plan, own_members, vouched_for
from fedjax_rec.key import KeyValues
from fedjax_rec.noise.accounting import composed

from .config import Config


def privacy_of(
    config: Config, plan: Plan, most_rounds: int, stopped_early: bool = False, data: Dataset | None = None
) -> dict[str, Any]:
    """The `privacy` object of a result. `most_rounds` is the most rounds that count against any client.

    Without `data`, it is judged by the keys alone.
    """
    outside = _public_facts(config, plan)
    own = plan.privacy.account(
        config.privacy_keys if plan.storage.messages else {},
        most_rounds,
        federated=config.method.federated,
        void=_breach(config, plan, stopped_early) or set_by_everyone(config.values, data, plan.reads),
        outside=outside,
        sampling=config.sampling,
        silos=plan.on_silos,
    )
    return composed(config.start.privacy, own, outside) if config.start else own


def set_by_everyone(keys: KeyValues, data: Dataset | None, reads: Collection[str] = ()) -> str | None:
    """How one user's data can change what the others train on, which no clip bounds; and how to prevent that."""
    if keys.get("data.split") == "time" and "data.validation_from" not in keys:
        return "everyone's times set where training ends. Give data.validation_from"
    if keys.get("data.retrained") == "time":
        return "a time split chose the users. Train from the source, with data.split=none"
    if keys.get("data.min_item_interactions", 1) > 1:
        return "everyone's histories choose which items stay. Set data.min_item_interactions=1"
    if data and data.ratings is not None and "data.rating_range" not in keys and one_user_sets_range(data):
        return "one user's rating sets the scale of all. Give data.rating_range"
    if data and data.user_features and "user_features" in reads and (scaled := data.user_features.scaled()):
        return f"everyone's {scaled[0]!r} sets that feature's scale. Name only categories in data.user_feature_columns"
    return None


def _breach(config: Config, plan: Plan, stopped_early: bool) -> str | None:
    """How clients' data reaches the result around the noise, if it does."""
    if reason := _of_method(plan.method):
        return reason
    fakes = fakes_in(plan)
    if fakes and not fakes.width:
        return f"the fake clients of {config['attack.name']} train on copies of honest histories"
    if plan.storage.report:
        return f"{plan.cohort.name} reads each client's {' and '.join(plan.storage.report)} outside the noise"
    if plan.sampler.needs_counts:
        return f"{plan.sampler.name} reads each client's items outside the noise"
    for part in (*plan.transforms, plan.aggregator, plan.cohort, plan.sampler, fakes and fakes.attack):
        only_post_processes = part and plan.privacy.precedes(part) and "emit" not in own_members(part)
        if part and not (vouched_for(part) or only_post_processes):
            return f"{part.name} does not set keeps_guarantee"
        if part and {"emit", "update"} <= own_members(part):
            return f"{part.name} learns from what it emits, outside the noise"
    if fakes and not config["attack.target"]:
        return "everyone's histories choose the item that the attack aims at. Name one in attack.target"
    if automatic := config.automatic():
        return f"{' and '.join(f'{key}=auto' for key in automatic)} chose on the raw validation items"
    if "privacy.epsilon_total" in config.values and (config["eval.patience"] or stopped_early):
        return f"{'eval.patience' if config['eval.patience'] else 'a callback'} chose the last round by raw metrics"
    return None


def _public_facts(config: Config, plan: Plan) -> str:
    """The sentence on what an ε does not cover."""
    facts = ["Metrics", "the history", "the catalogue"]
    if plan.hides_new_items:
        facts.append("which items nobody trains on")
    if "user_features" in plan.reads:
        facts.append("the categories of the users' features")
    if plan.on_silos:
        facts.append("which silo each user is in")
    if plan.task.rated:
        facts.append("the range of the ratings")
    if config.validation_chooses:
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
