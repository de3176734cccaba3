"""Keys that are each allowed, but would give a new run a number that misleads. A stored run with them still opens."""

import math

import numpy as np

from fedjax_rec.config.config import Config
from fedjax_rec.engine.local.optimizers import first_step
from fedjax_rec.engine.network import SHARE, fake_clients
from fedjax_rec.engine.plans.storage import Layout
from fedjax_rec.errors import InputError
from fedjax_rec.uploads.compression import FEEDBACK


def check_new_run(config: Config, clients: int) -> None:
    layout = config.layout()
    _check_attack(config, layout, clients)
    _check_tracked_uploads(config, layout)
    _check_rates(config)
    if config["data.split"] == "none":
        _check_needs_no_validation(config)


def _check_attack(config: Config, layout: Layout, clients: int) -> None:
    share = SHARE(config.values)
    if not layout.attack or share == 0:  # a share of 0 asks for the exposure with no attack
        return
    fakes = int(fake_clients(share, clients))
    if np.round(np.float32(config["participation"]) * fakes) == 0:
        raise InputError(
            f"The attack would never start: attack.share={share:g} of {clients:,} clients, at "
            f"participation={config['participation']:g}, puts no fake client in a round. Raise attack.share."
        )
    if (first := layout.attack.first_round()) >= config["rounds"]:
        cure = "Lower attack.start, or give more rounds" if "attack.start" in config.values else "Give more rounds"
        raise InputError(
            f"The attack would never start: it waits for {first} of the {config['rounds']} rounds. {cure}."
        )


def _check_tracked_uploads(config: Config, layout: Layout) -> None:
    if not config.method.tracks_uploads:
        return
    subject = f"{config['method']}'s clients keep state that must add up to the server's"
    if layout.aggregator.robust:
        raise InputError(
            f"{subject}, which only the mean keeps true. So it cannot take server.rule={config['server.rule']}."
        )
    if FEEDBACK(config.values):
        raise InputError(f"{subject}, and so make up for compression already. Set upload.feedback=false.")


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
