"""Keys that are each allowed, but not together or not on this data. A stored run with them still opens."""

import math

import numpy as np

from fedjax_rec.attacks.attack import fakes_in
from fedjax_rec.config import AUDIT_KEYS, OF_FEDERATION, Config
from fedjax_rec.data import Dataset, check_ordered
from fedjax_rec.data.candidates import new_pool
from fedjax_rec.engine import Implicit, Plan, bytes_of, cohort_size, first_step, overrides
from fedjax_rec.errors import InputError
from fedjax_rec.storage import log

_MANY_DRAWS = 1e11  # minutes on a CPU


def check_new_run(config: Config, data: Dataset | None) -> None:
    """Without `data`, the run is on `synthetic` that is yet to be made."""
    plan = config.bind(data)
    if "init" in config.values and not config.start:
        raise InputError("init applies to a single run: to `run` and `skew`.")
    _check_centralised(config)
    check_silos(config, plan)
    plan.check()
    if plan.task.ordered and (data or "data.follow" not in config.values):
        check_ordered(data, config["method"])
    for probe in config.probes:
        probe.check(plan.method)
    _check_attack(config, plan)
    _check_tracked_uploads(config, plan)
    _check_noise(config, plan)
    _check_rates(config)
    _check_server_steps(config, plan)
    if config["eval.items"] == "new":
        _check_new_items(config, data)
    if config["data.split"] == "none":
        _check_needs_no_validation(config)


def check_silos(config: Config, plan: Plan) -> None:
    if not plan.on_silos:
        return
    if reason := plan.method.against_silos or _against_silos(plan):
        raise InputError(f"{config['method']} cannot run on silos: {reason}.")
    for key, needed in (("protocol", "strict"), ("client.sampler", "uniform")):
        if config.values.get(key, needed) != needed:
            raise InputError(f"Silos draw only uniform negatives that avoid the training items. Set {key}={needed}.")
    if plan.hides_new_items:
        raise InputError("Silos draw negatives from the whole catalogue, so they cannot take data.split=new-items.")
    if "p" in plan.storage.report:
        raise InputError(f"{plan.cohort.name} asks each client for its vector p, and a silo has one for each user.")


def _against_silos(plan: Plan) -> str | None:
    storage = plan.storage
    if plan.task.rated:
        return "silos train on interactions, and not on ratings"
    if not (plan.task.ordered or type(plan.task) is Implicit):
        return "its client makes one user's vector from that user's whole history"
    if storage.given:
        return "it reads features, which silos do not hold"
    if storage.records or overrides(plan.method, "download"):
        return "its server keeps parameters for each single user"
    for hook in ("personalise", "fit", "extra_rows"):
        if overrides(plan.method, hook):
            return f"its {hook} works on one user's history"
    has_vector = "p" in storage.private and not storage["p"].by_item and len(storage["p"].unit) == 1
    return None if has_vector or plan.task.ordered else "it has no private vector p, of which each user would get one"


def check_no_audit(config: Config) -> None:
    if names := config.values.keys() & AUDIT_KEYS.keys():
        raise InputError(f"{min(names)} applies to `audit` alone.")


def _check_new_items(config: Config, data: Dataset | None) -> None:
    if (attack := config.parts.attack) and attack.width:
        raise InputError("A targeted attack's exposure is measured in the whole catalogue. Set eval.items=all.")
    if data:
        for part in ("validation", "test"):
            new_pool(data, part, "new")


def _check_centralised(config: Config) -> None:
    """A stored configuration may still have such keys."""
    if not config.method.federated and (names := config.given & OF_FEDERATION.keys()):
        raise InputError(f"{min(names)} does not apply to {config['method']}, which is centralised.")


def _check_attack(config: Config, plan: Plan) -> None:
    fakes = fakes_in(plan)
    if not fakes:
        return
    if np.round(np.float32(config["participation"]) * int(fakes.count())) == 0:
        raise InputError(
            f"The attack would never start: attack.share={config['attack.share']:g} of {plan.clients:,} clients, at "
            f"participation={config['participation']:g}, puts no fake client in a round. Raise attack.share."
        )
    if (first := fakes.attack.first_round()) >= config["rounds"]:
        cure = "Lower attack.start, or give more rounds" if "attack.start" in config.values else "Give more rounds"
        raise InputError(
            f"The attack would never start: it waits for {first} of the {config['rounds']} rounds. {cure}."
        )


def _check_server_steps(config: Config, plan: Plan) -> None:
    never = "so the server would never step"
    if config.values.get("network.dropout") == 1:
        raise InputError(f"network.dropout=1 loses every upload, {never}.")
    if (chances := config.objects.get("network.chances")) and not any(chances.values):
        raise InputError(f"network.chances lets nobody take part, {never}.")
    if "server.buffer" in config.values and "server.buffer" not in config.objects:
        fixed = not (plan.cohort.secret or "participation" in config.objects)
        share = config["participation"] if fixed else 1
        fakes = fakes_in(plan)
        cohort = int(cohort_size(share, plan.clients)) + (math.ceil(share * int(fakes.count())) if fakes else 0)
        if config["server.buffer"] > (most := cohort * config["rounds"]):
            raise InputError(
                f"server.buffer={config['server.buffer']:g} is above the {most:,} uploads that {config['rounds']:,} "
                f"rounds can bring, {never}. Lower it, or give more rounds."
            )


def _check_tracked_uploads(config: Config, plan: Plan) -> None:
    if not config.method.tracks_uploads:
        return
    subject = f"{config['method']}'s clients keep state that must add up to the server's"
    if plan.aggregator.robust:
        raise InputError(
            f"{subject}, which only the mean keeps true. So it cannot take server.rule={config['server.rule']}."
        )
    if config.values.get("upload.feedback"):
        raise InputError(f"{subject}, and so make up for compression already. Set upload.feedback=false.")


def _check_noise(config: Config, plan: Plan) -> None:
    mechanism = config.mechanism
    if mechanism.has_state and not mechanism.local and plan.aggregator.robust:
        raise InputError(f"{mechanism.label} has state for one sum a round, so it needs server.rule=mean.")
    draws = config["participation"] * plan.clients * bytes_of(plan.storage.messages, plan.items) / 4
    if plan.own_noise and draws * config["rounds"] > _MANY_DRAWS:
        log.warning(
            f"Each client draws its own noise, since a part cannot take it pooled. That is {draws:,.0f} numbers a "
            "round, which is slow. A lower participation or model.dim needs fewer."
        )


def _check_needs_no_validation(config: Config) -> None:
    if keys := (["eval.patience"] if config["eval.patience"] else config.automatic()):
        raise InputError(f"{keys[0]}={config[keys[0]]} needs validation items, and data.split=none has none.")


def _check_rates(config: Config) -> None:
    for rate, optimizer in config.idle_rates.items():
        if rate not in config.given:
            continue
        own = float(first_step(config.objects[optimizer], np.zeros(1, np.float32)))
        if rate in config.objects or not math.isclose(own, config[rate], rel_tol=1e-3):
            raise InputError(
                f"{rate} does nothing, since {optimizer} is an optimiser with another learning rate of its own. "
                "Leave it out, or pass a function of the rate, such as optax.adam."
            )
