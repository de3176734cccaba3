"""The built-in keys: those of a run as a whole, and all that the lower layers declare beside their readers."""

from fedjax_rec import aggregators, attacks, theory, uploads
from fedjax_rec.config import objects
from fedjax_rec.data.keys import KEYS as DATA_KEYS
from fedjax_rec.engine import network
from fedjax_rec.engine.arrays import loops
from fedjax_rec.engine.batching import cohort, size_classes
from fedjax_rec.engine.interface import client, method
from fedjax_rec.engine.interface import server_step as server
from fedjax_rec.engine.local import losses, negatives
from fedjax_rec.engine.machine import devices
from fedjax_rec.engine.scores import scorer as scoring
from fedjax_rec.key import Key, declare
from fedjax_rec.methods import METHODS
from fedjax_rec.methods import factorisation as parts
from fedjax_rec.models import choice
from fedjax_rec.noise import accounting

# The round reads none of these.
RUN_KEYS = (
    declare("method", "calibrated-sam", "the method's name"),
    declare("preset", "tuned", "the method's set of values: `tuned`, `paper`, or for the default `catalogue`"),
    declare("rounds", 100, "rounds of training", least=1),
    declare("seed", 0, "seed of the initialisation, the cohorts, the negatives and the noise"),
    declare("eval.every", 5, "rounds between validations; the last round is always one", least=1),
    declare("eval.k", 10, "the cut-off of the metrics, or several between commas", least=1, several=True),
    declare(
        "eval.select",
        "full_ndcg",
        "the validation metric that picks the best round, at the first cut-off",
        choices=("hr", "ndcg", "full_hr", "full_ndcg", "mrr", "full_mrr"),
    ),
    declare("eval.patience", 0, "stop after this many validations with no better score; 0 never stops"),
    objects.METRICS,
    declare("eval.users", 0, "evaluate on a fixed sample of this many users; 0 is all"),
    declare(
        "checkpoint.every", 0, "rounds between checkpoints; 0 saves as often as takes 5% of the time", incidental=True
    ),
    declare(
        "memory.gb", 0.0, "the memory that a run may need, in GB; 0 asks the machine", traced=False, incidental=True
    ),
)
_READERS = choice, method, client, losses, negatives, loops, parts, server, accounting, scoring
_PARTS = aggregators, aggregators.mean, objects, network, attacks, attacks.sign_flip
_UPLOADS = uploads.compression, uploads.drop, uploads.privacy, uploads.row_clip
_BATCHING = cohort, devices, size_classes
_SECTIONS = (
    "",
    "data",
    "model",
    "client",
    "private",
    "buffer",
    "sam",
    "server",
    "upload",
    "privacy",
    "network",
    "attack",
    "eval",
    "engine",
)


def _gathered() -> dict[str, Key]:
    declared = [
        x for module in (*_READERS, *_PARTS, *_UPLOADS, *_BATCHING) for x in vars(module).values() if isinstance(x, Key)
    ]
    keys = {key.name: key for key in (*RUN_KEYS, *DATA_KEYS, *declared)}
    places = {section: i for i, section in enumerate(_SECTIONS)}
    keys = dict(sorted(keys.items(), key=lambda item: places.get(item[0].rpartition(".")[0], len(places))))
    for owner in (*aggregators.RULES.values(), *attacks.ATTACKS.values(), *METHODS.values()):
        keys |= {name: key for name, key in method.own_keys(owner).items() if name not in keys}
    return keys | theory.schedules.AGGREGATION_KEYS | theory.schedules.CALIBRATION_KEYS


KEYS = _gathered()
