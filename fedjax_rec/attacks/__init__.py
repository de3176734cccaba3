"""Published poisoning attacks, simulated on fake clients, for judging defences. One goes in the key `attack.name`."""

from .a_hum import AHum
from .attack import Attack, Targeted
from .pieck import PIECK
from .poisonfrs import PoisonFRS
from .sign_flip import SignFlip

ATTACKS: dict[str, type[Attack]] = {"sign-flip": SignFlip, "a-hum": AHum, "pieck": PIECK, "poisonfrs": PoisonFRS}

__all__ = ["PIECK", "AHum", "Attack", "PoisonFRS", "SignFlip", "Targeted"]
