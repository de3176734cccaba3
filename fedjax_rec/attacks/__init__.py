"""Published poisoning attacks, simulated on fake clients, for judging defences. One goes in the key `attack.name`."""

from fedjax_rec.attacks.a_hum import AHum
from fedjax_rec.attacks.attack import Attack
from fedjax_rec.attacks.pieck import PIECK
from fedjax_rec.attacks.poisonfrs import PoisonFRS
from fedjax_rec.attacks.sign_flip import SignFlip
from fedjax_rec.attacks.targeted import Targeted

ATTACKS: dict[str, type[Attack]] = {"sign-flip": SignFlip, "a-hum": AHum, "pieck": PIECK, "poisonfrs": PoisonFRS}

__all__ = ["PIECK", "AHum", "Attack", "PoisonFRS", "SignFlip", "Targeted"]
