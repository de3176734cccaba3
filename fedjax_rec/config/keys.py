"""The keys of a run as a whole, and the catalogue of all built-in keys. Each owner lists its own."""

from fedjax_rec.aggregators import RULES
from fedjax_rec.attacks import ATTACKS
from fedjax_rec.attacks.attack import TARGET
from fedjax_rec.cohorts import COHORTS, SAMPLERS
from fedjax_rec.data import DATA_KEYS
from fedjax_rec.engine import COHORT, NETWORK, Decoys, Implicit, NextItem
from fedjax_rec.engine.keys import KEYS as ENGINE_KEYS
from fedjax_rec.evaluation.metrics import RATING_METRICS
from fedjax_rec.evaluation.ranking import EXTRA_METRICS
from fedjax_rec.key import Key, keys_of
from fedjax_rec.methods import METHODS, factorisation
from fedjax_rec.methods.rated_als import RatedALS
from fedjax_rec.models.choice import MODEL, MODELS
from fedjax_rec.noise.interface import DELTA
from fedjax_rec.noise.mechanisms import MECHANISMS
from fedjax_rec.theory.schedules import AGGREGATION_KEYS, CALIBRATION_KEYS
from fedjax_rec.uploads import BUILT_IN

METRICS = Key(
    "none",
    "further metrics, between commas. In Python, functions of a `fr.Ranking` too",
    choices=("none", "all", *EXTRA_METRICS),
    several=True,
)
AUDIT_KEYS = {
    "audit.rounds": Key(
        5, "for `audit`: the rounds in a row that its second attack sees", least=1, most=1000, optional=True
    ),
    "audit.feature": Key("", "for `audit`: a column of the users' features to guess from an upload", optional=True),
}

# The round reads none of these.
RUN_KEYS = {
    "method": Key("calibrated-sam", "the method's name"),
    "preset": Key("tuned", "the method's set of values: `tuned`, `paper`, or for the default `catalogue`"),
    "rounds": Key(100, "rounds of training", least=1),
    "seed": Key(0, "seed of the initialisation, the cohorts, the negatives and the noise"),
    "eval.every": Key(5, "rounds between validations; the last round is always one", least=1),
    "eval.k": Key(10, "the cut-off of the metrics, or several between commas", least=1, several=True),
    "eval.select": Key(
        "full_ndcg",
        "the validation metric that picks the best round, at the first cut-off; on ratings by default `rmse`",
        choices=("hr", "ndcg", "full_hr", "full_ndcg", "mrr", "full_mrr", *RATING_METRICS),
    ),
    "eval.patience": Key(0, "stop after this many validations with no better score; 0 never stops"),
    "eval.metrics": METRICS,
    "eval.users": Key(0, "evaluate on a fixed sample of this many users; 0 is all"),
    "observe.users": Key(
        10_000, "keep the probes' values of a fixed sample of this many users; 0 is all", incidental=True
    ),
    "observe.every": Key(1, "rounds between those whose values are kept", least=1, incidental=True),
    "init": Key(
        "", "the folder of a run whose parameters this one starts from. In Python, a result too", optional=True
    ),
    "checkpoint.every": Key(0, "rounds between checkpoints; 0 saves as often as takes 5% of the time", incidental=True),
    "checkpoint.keep": Key(2, "how many of the latest checkpoints stay", least=2, incidental=True),
    "memory.gb": Key(0.0, "the memory that a run may need, in GB; 0 asks the machine", traced=False, incidental=True),
    **AUDIT_KEYS,
}
# These choose the parts of a federated method that uploads.
PART_KEYS = {
    "server.rule": Key("mean", "how the server combines uploads. In Python, a class too", choices=tuple(RULES)),
    "cohort.rule": Key("uniform", "who takes part in a round. In Python, a class too", choices=tuple(COHORTS)),
    "attack.name": Key("none", "what fake clients do. In Python, a class too", choices=("none", *ATTACKS)),
    "upload.transforms": Key(
        "",
        "upload transforms of your own: in Python a list of classes, on the command line `module:Class+module:Class`",
        optional=True,
    ),
}
SAMPLER = {"client.sampler": Key("uniform", "how negatives are drawn. In Python, a class too", choices=tuple(SAMPLERS))}
OF_FEDERATION = COHORT | NETWORK | PART_KEYS | keys_of(*BUILT_IN)  # which a centralised reference does not take

# For each key that chooses an owner, the keys of all its built-in choices.
OF_CHOICES = {
    "model.name": MODELS["neumf"],
    "server.rule": keys_of(*RULES.values()),
    "cohort.rule": keys_of(*COHORTS.values()),
    "client.sampler": keys_of(*SAMPLERS.values()),
    "attack.name": keys_of(*ATTACKS.values()) | TARGET,
    "privacy.mechanism": DELTA | keys_of(*MECHANISMS.values()),
}
KEYS = (
    RUN_KEYS
    | DATA_KEYS
    | {"model.name": MODEL}
    | ENGINE_KEYS
    | Implicit.keys
    | SAMPLER
    | NextItem.keys
    | Decoys.keys
    | factorisation.KEYS
    | OF_FEDERATION
    | {name: key for keys in OF_CHOICES.values() for name, key in keys.items()}
)
KEYS |= {name: key for name, key in keys_of(RatedALS, *METHODS.values()).items() if name not in KEYS}
KEYS |= AGGREGATION_KEYS | CALIBRATION_KEYS
INCIDENTAL = [name for name, key in KEYS.items() if key.incidental]  # they change no result
