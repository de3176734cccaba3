"""The keys that the engine reads, by who takes them. Where a run does not take one, the engine reads its default."""

from fedjax_rec.key import Key

from .local.optimizers import OPTIMIZERS, SERVER_OPTIMIZERS

EVERY_RUN = {
    "protocol": Key("strict", "`published` leaks the held-out items into training", choices=("strict", "published")),
    "eval.context": Key(
        "train",
        "what a client holds at the test: its training items, or its validation items too",
        choices=("train", "validation"),
    ),
    "eval.items": Key(
        "all",
        "what is ranked: the catalogue, or the evaluated part's own items that nobody trains on",
        choices=("all", "new"),
    ),
    "devices": Key(0, "devices to use; 0 is all", most=4096, incidental=True),
    "engine.tile": Key(
        8,
        "the positives in a tile; by default it follows the data, and 0 asks for size classes",
        most=4096,
        incidental=True,
        optional=True,
    ),
    "engine.classes": Key(0, "the most size classes; 0 chooses up to six", most=16, incidental=True),
    "engine.chunk_rows": Key(0, "the most rows in one vmapped chunk; 0 chooses by the device", incidental=True),
    "engine.static_loops": Key(
        False,
        "give every loop its longest length, which is slower but lets `jax.grad` through a round",
        incidental=True,
    ),
}

# A federated method takes these.
COHORT = {"participation": Key(1.0, "share of the clients in a round", most=1, positive=True)}
NETWORK = {
    "network.delay": Key(0, "a client's table is older than the server's by up to so many rounds", most=1000),
    "network.chances": Key(
        "",
        "in Python, each user's chance of taking part once chosen: an array, or a mapping or Series by id",
        optional=True,
    ),
}

# A method names those of the rest that it reads in `takes`.
VECTORS = {
    "model.dim": Key(32, "length of the user and item vectors", least=1),
    "model.init_scale": Key(0.1, "standard deviation of the user and item vectors' initial values"),
}
OPTIMIZER = {
    "client.optimizer": Key(
        "sgd",
        "the clients' optimiser, fresh each round; momentum is 0.9. In Python, one of optax's too",
        choices=tuple(OPTIMIZERS),
    )
}
STEPS = {
    "client.lr": Key(1.0, "the clients' learning rate"),
    "client.epochs": Key(1, "local passes over the samples", least=1),
    "client.batch_size": Key(0, "examples in a local step; 0 is all"),
}
SAM = {
    "sam.rho_shared": Key(0.0, "SAM radius of the shared parameters; 0 is off", off_at_zero=True),
    "sam.rho_private": Key(0.0, "SAM radius of the private parameters; 0 is off", off_at_zero=True),
}
RECENCY = {
    "client.half_life": Key(
        0.0, "a client is scored with each training item weighted by 0.5^(age/this); 0 is off", off_at_zero=True
    )
}
SERVER_STEP = {
    "server.optimizer": Key(
        "sgd",
        "the optimiser that steps on minus the mean upload. In Python, one of optax's too",
        choices=(*OPTIMIZERS, *SERVER_OPTIMIZERS),
    ),
    "server.lr": Key(1.0, "the server's learning rate; SGD at 1 is plain averaging"),
    "server.weight_decay": Key(
        0.0, "this times a shared parameter is added to its gradient; under `adamw`, to its step"
    ),
    "server.anneal": Key(
        0.0,
        "rounds over which the server's rate falls along a cosine, to a twentieth; by default it stays",
        off_at_zero=True,
        optional=True,
    ),
    "server.beta1": Key(0.9, "decay of the server's momentum; by default 0.9", most=1, optional=True),
    "server.beta2": Key(
        0.999,
        "decay of the server's second moment; by default 0.999, and 0.99 for `fedadam` and `fedyogi`",
        most=1,
        optional=True,
    ),
    "server.epsilon": Key(
        1e-8,
        "added to the root of the server's second moment; by default 1e-8, and 1e-3 for the `fed` optimisers",
        positive=True,
        optional=True,
    ),
}
WEIGHING = {
    "server.weights": Key("equal", "clients weigh alike, or by their histories' lengths", choices=("equal", "size")),
    "server.average": Key(
        "all",
        "a row's mean is over the cohort, those who touched it, or every client, absent or not",
        choices=("all", "touched", "population"),
    ),
}
COPIES = {
    "eval.table": Key("server", "score on the server's table or the client's own copy", choices=("server", "local"))
}

# These mean nothing to a method that uploads nothing.
OF_UPLOADS = {*SERVER_STEP, *WEIGHING, *COPIES, "sam.rho_shared"}
KEYS = EVERY_RUN | COHORT | VECTORS | OPTIMIZER | STEPS | RECENCY | SAM | SERVER_STEP | WEIGHING | COPIES | NETWORK
