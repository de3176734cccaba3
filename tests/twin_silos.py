"""The oracle for silos: plain training on a table of (user, item, negatives) rows, in NumPy float64."""

import numpy as np
from scipy.special import expit
from twin import Optimizer
from twin_draws import Draws

from fedjax_rec.engine.arrays import permute
from fedjax_rec.engine.interface.client import SHUFFLES
from fedjax_rec.engine.local.losses import SHUFFLE_ROUNDS
from fedjax_rec.engine.rounds.state import round_streams


class SparseAdam:
    """Only the rows of a batch's users move, and only their moments change."""

    def __init__(self, rate, like):
        self.rate, self.m, self.v, self.t = rate, 0 * like, 0 * like, 0

    def step(self, x, g, rows):
        x, self.t = x.copy(), self.t + 1
        self.m[rows] = 0.9 * self.m[rows] + 0.1 * g[rows]
        self.v[rows] = 0.999 * self.v[rows] + 0.001 * g[rows] ** 2
        x[rows] -= self.rate * (self.m / (1 - 0.9**self.t) / (np.sqrt(self.v / (1 - 0.999**self.t)) + 1e-8))[rows]
        return x


class SiloTwin:
    """`fedmf`, `fedapm` or `feddecomp` with Adam, the dot product and the cross-entropy, and every silo in a round."""

    def __init__(self, config, data, start):
        self.config, self.data, self.name = config.bind(data).config, data, config["method"]
        self.Q, self.p = np.float64(start["Q"]), np.float64(start["p"])
        self.silos = [
            {name: np.float64(start[name][silo]) for name in ("A", "B", "y Q", "z Q") if name in start}
            for silo in range(len(data.silo_ids))
        ]

    def table(self, x):
        return x["Q"] + x["A"] @ x["B"] / len(x["B"]) if "A" in x else x["Q"]

    def scores(self):
        return np.stack(
            [self.table(self.silos[s] | {"Q": self.Q}) @ p for s, p in zip(self.data.silo_of, self.p, strict=True)]
        )

    def batches(self, state, silo):
        """For each epoch in turn, a list of `[batch, 2 + negatives]`: a user, an item of theirs, and negatives."""
        rows = []
        for user in np.flatnonzero(self.data.silo_of == silo):
            history = self.data.train[user]
            negatives = Draws(state, self.data, self.config, user).items[len(history) :]
            rows.append(np.column_stack([np.full(len(history), user), history, negatives.reshape(len(history), -1)]))
        rows = np.concatenate(rows)
        size = self.config["client.batch_size"]
        for epoch in range(100):
            stream = round_streams(state.seed, state.round).clients.fold(silo).branch(SHUFFLES + epoch)
            places = permute(stream, np.arange(len(rows), dtype=np.int32), np.int32(len(rows)), SHUFFLE_ROUNDS)
            yield np.split(rows[np.argsort(places)], range(size, len(rows), size))

    def gradients(self, x, batch):
        users, items = batch[:, 0], batch[:, 1:]
        table = self.table(x)
        slopes = (expit(np.einsum("bid,bd->bi", table[items], x["p"][users])) - np.eye(items.shape[1])[0]) / items.size
        g = {"Q": 0 * table, "p": 0 * x["p"]}
        np.add.at(g["Q"], items, slopes[:, :, None] * x["p"][users][:, None])
        np.add.at(g["p"], users, np.einsum("bi,bid->bd", slopes, table[items]))
        np.add.at(g["p"], users, self.config["private.weight_decay"] * x["p"][users] / len(users))
        return g | ({"A": g["Q"] @ x["B"].T / len(x["B"]), "B": x["A"].T @ g["Q"] / len(x["B"])} if "A" in x else {})

    def train(self, x, names, epochs, batches, pull=lambda name, x: 0):
        rates = dict.fromkeys("AB", self.config.get("buffer.lr")) | {"Q": self.config["client.lr"]}
        dense = {name: Optimizer("adam", rates[name]) for name in names if name != "p"}
        sparse = SparseAdam(self.config["client.lr"] * self.config["private.lr_scale"], x["p"])
        for batch in (batch for _ in range(epochs) for batch in next(batches)):
            g = {name: value + pull(name, x) for name, value in self.gradients(x, batch).items() if name in names}
            x = x | {name: optimizer.step(x[name], g[name]) for name, optimizer in dense.items()}
            if "p" in names:
                x["p"] = sparse.step(x["p"], g["p"], np.unique(batch[:, 0]))
        return x

    def round(self, state):
        config = self.config
        uploads = []
        for silo, own in enumerate(self.silos):
            batches, x = self.batches(state, silo), own | {"Q": self.Q, "p": self.p}
            epochs, first = config["client.epochs"], config.get("private.epochs")
            if self.name == "fedmf":
                x = self.train(x, "Qp", epochs, batches)
            if self.name == "feddecomp":
                x = self.train(self.train(x, "pAB", first, batches), "Qp", epochs - first, batches)
            if self.name == "fedapm":
                x = self.train(x, "p", first, batches, lambda _, x: config["admm.proximity"] * (x["p"] - self.p))
                x = self.train(x, "Q", epochs, batches, self.augmented)
                x["y Q"] = x["y Q"] + x["Q"] - self.Q
                x["z Q"] = x["Q"] + x["y Q"]
            uploads.append(x.get("z Q", x["Q"]) - own.get("z Q", self.Q))
            self.p = x["p"]
            own.update({name: x[name] for name in own})
        self.Q = self.Q + config["server.lr"] * (np.mean(uploads, axis=0) - config["server.weight_decay"] * self.Q)

    def augmented(self, name, x):
        return self.config["admm.penalty"] * (x["Q"] - self.Q + x["y Q"]) + self.config["admm.weight_decay"] * x["Q"]
