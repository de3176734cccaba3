"""The oracle: each method in NumPy float64, with a loop over clients, dense tables and gradients by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit
from twin_draws import Draws, noise_key
from twin_models import SCORERS, with_factors

from fedjax_rec.engine.arrays.random import in_cohort
from fedjax_rec.engine.rounds.state import round_streams
from fedjax_rec.noise.mechanisms import pooled_laplace_noise


def flat(params):
    """Each leaf in float64, under its path, such as `W/params/output/bias`."""
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(x, np.float64) for path, x in leaves}


def norm(arrays):
    return np.sqrt(sum((x**2).sum() for x in arrays))


def propagated(scorer, x, history):
    """LightGCN's scores, and their way back."""
    share = 1 / np.sqrt(len(history))
    scores, back = scorer(x | {"p": (x["p"] + share * x["Q"][history].sum(axis=0)) / 2})

    def whole_way_back(slope):
        g = back(slope)
        g["Q"][history] += share * g["p"] / 2
        return g | {"p": g["p"] / 2}

    return scores, whole_way_back


class Optimizer:
    def __init__(self, kind, rate, decay=0.0):
        self.kind, self.rate, self.decay = kind, rate, decay
        self.m = self.v = self.t = 0

    def step(self, x, g):
        if self.kind == "adamw":
            x = x * (1 - self.rate * self.decay)
        else:
            g = g + self.decay * x
        if self.kind == "momentum":
            g = self.m = 0.9 * self.m + g
        if self.kind in ("adam", "adamw", "rmsprop"):
            self.t, memory = self.t + 1, 0 if self.kind == "rmsprop" else 0.9
            self.m, self.v = memory * self.m + (1 - memory) * g, 0.999 * self.v + 0.001 * g * g
            g = self.m / (1 - memory**self.t) / (np.sqrt(self.v / (1 - 0.999**self.t)) + 1e-8)
        return x - self.rate * g


class Twin:
    def __init__(self, config, data, start):
        """`config` is a resolved one, and `start` is the engine's first parameters."""
        self.config, self.data, self.name = config.bind(data).config, data, config["method"]
        self.federal = [name for name in flat(start) if name[0] in ("Q" if self.name == "gpfedrec" else "QW")]
        start = flat({name: x for name, x in start.items() if name[0] not in "yzmc"})
        self.prior, self.counts = start.pop("prior", None), 0
        self.shared = {name: start.pop(name) for name in self.federal if config.method.uploads}
        self.private = [{name: x[user] for name, x in start.items()} for user in range(data.users)]
        for own in self.private:
            if "A" in own:
                own["A"] = np.zeros((data.items, config["buffer.rank"]))
        self.copies, self.moments, self.measures = {}, {}, {}
        # FedAPM's duals, and the z that the server holds for each client.
        self.y = [{name: 0 * x for name, x in self.shared.items()} for _ in self.private]
        # SCAFFOLD's control variates.
        self.c, self.own_c = dict(self.y[0]), [dict(y) for y in self.y]
        self.z = [dict(self.shared) for _ in self.private]
        self.server = {
            name: Optimizer(*(config[f"server.{key}"] for key in ("optimizer", "lr", "weight_decay")))
            for name in self.shared
        }

    def forward(self, x, buffered=True):
        scores, back = self.personal(x, buffered)
        return scores + (0 if self.prior is None else self.prior), back

    def personal(self, x, buffered):
        scorer = SCORERS[self.config.get("model.name")]
        if self.name == "lightgcn":
            return propagated(scorer, x, self.history)
        if "D" in x:
            scores, back = scorer(x | {"Q": x["Q"] + x["D"]})
            return scores, lambda slope: back(slope) | {"D": back(slope)["Q"]}
        return with_factors(scorer, x, by_rank=self.name == "feddecomp") if buffered else scorer(x)

    def loss_and_gradients(self, x, batch, history, buffered=True):
        (scores, back), slope = self.forward(x, buffered), np.zeros(self.data.items)
        first, second = batch.T
        if self.config["client.loss"] == "bce":
            weight, negatives = self.config["client.negative_weight"], self.config["client.negatives"]
            weights = np.where(second, 1, weight) / np.mean([1] + [weight] * negatives)
            loss = weights * (np.logaddexp(0, scores[first]) - second * scores[first])
            np.add.at(slope, first, weights * (expit(scores[first]) - second) / len(batch))
        elif self.config["client.loss"] == "softmax":
            negatives = self.draws.items[len(history) :]
            others = np.exp(scores[negatives]) * self.config["client.negative_weight"] / len(negatives)
            totals = np.exp(scores[first]) + others.sum()
            loss = np.log(totals) - scores[first]
            np.add.at(slope, first, (np.exp(scores[first]) / totals - 1) / len(batch))
            np.add.at(slope, negatives, others * (1 / totals).mean())
        else:
            loss = np.logaddexp(0, scores[second] - scores[first])
            pull = expit(scores[second] - scores[first]) / len(batch)
            np.add.at(slope, first, -pull)
            np.add.at(slope, second, pull)
        g = back(slope)
        if "A" in g and self.config["buffer.rows"] == "history":
            g["A"][np.setdiff1d(np.arange(self.data.items), history)] = 0
        return loss.mean(), g

    def uphill(self, x, g, names, side):
        group = [name for name in names if (name in self.shared) == (side == "shared")]
        size = norm(g[name] for name in group)
        return {name: x[name] + self.config[f"sam.rho_{side}"] * g[name] / size for name in group if size > 0}

    def optimizer(self, name, rate):
        return Optimizer(self.config["client.optimizer"], rate, self.config["private.weight_decay"] * (name == "p"))

    def train(self, x, draws, turns, epochs, buffered=True, added=lambda x: {}):
        """On each batch, a step for each of `turns`, which map names to rates. `added` gives more gradient."""

        def gradient(x, batch):
            g = self.loss_and_gradients(x, batch, draws.history, buffered)[1]
            return g | {name: g[name] + more for name, more in added(x).items()}

        turns = [{name: self.optimizer(name, rate) for name, rate in rates.items()} for rates in turns]
        for batch in draws.batches(epochs, self.config["client.batch_size"]):
            for turn in turns:
                g = gradient(x, batch)
                g = gradient(x | self.uphill(x, g, turn, "shared") | self.uphill(x, g, turn, "private"), batch)
                x = x | {name: optimizer.step(x[name], g[name]) for name, optimizer in turn.items()}
        return x

    def rates(self, x, *kinds):
        """The rates of the parameters whose names start with one of `kinds`."""
        config, rate = self.config, self.config["client.lr"]
        rates = {"Q": rate, "W": rate * config.get("model.lr_scale", 1), "p": rate * config["private.lr_scale"]}
        return {name: rates.get(name[0], config.get("buffer.lr")) for name in x if name.startswith(kinds)}

    def change(self, x):
        return {name: x[name] - u for name, u in self.shared.items()}

    def clipped(self, upload):
        if not upload or "privacy.clip" not in self.config:
            return upload
        along = self.shared["Q"].mean(axis=0) / np.linalg.norm(self.shared["Q"].mean(axis=0))
        upload = upload | {
            "Q": upload["Q"] - self.config.get("privacy.damping", 0) * np.outer(upload["Q"] @ along, along)
        }
        order, bound = 1 if self.config["privacy.mechanism"] == "laplace" else 2, self.config["privacy.clip"]
        size = np.linalg.norm(np.concatenate([x.ravel() for x in upload.values()]), order)
        return {name: x * bound / size if 0 < bound < size else x for name, x in upload.items()}

    def fedmf(self, x, draws, user):
        def pull(x):
            return {name: self.config.get("prox.mu", 0) * gap for name, gap in self.change(x).items()}

        x = self.train(x, draws, [self.rates(x, "Q", "W", "p")], self.config["client.epochs"], added=pull)
        return x, self.change(x)

    fedncf = fedsim = fedprox = lightgcn = local = fedmf

    def pfedclr(self, x, draws, user):
        x = self.train(x, draws, [self.rates(x, "Q", "W")], self.config["client.epochs"], buffered=False)
        x = self.train(x, draws, [self.rates(x, "p", "A", "B")], self.config["private.epochs"])
        return x, self.change(x)

    def calibrated_sam(self, x, draws, user):
        x, upload = self.pfedclr(x, draws, user)
        if self.prior is not None:
            own = np.isin(np.arange(self.data.items), draws.history)
            upload["counts"] = self.config["prior.upload"] * own / own.sum()
        return x, upload

    def follow_counts(self, mean):
        """The default's prior. Gives what its decay adds to Q's gradient."""
        self.counts = self.counts + mean
        shares = np.maximum(self.counts, 0) / np.maximum(self.counts, 0).sum()
        self.prior = self.config["prior.weight"] * np.log(shares * len(shares) + self.config["prior.floor"])
        return self.config["prior.weight_decay"] * shares[:, None] * self.shared["Q"]

    def feddecomp(self, x, draws, user):
        first = self.config["private.epochs"]
        x = self.train(x, draws, [self.rates(x, "p", "A", "B", "factors")], first)
        x = self.train(x, draws, [self.rates(x, "Q", "W", "p")], self.config["client.epochs"] - first)
        return x, self.change(x)

    def fedalt(self, x, draws, user):
        x = self.train(x, draws, [self.rates(x, "p")], self.config["private.epochs"])
        x = self.train(x, draws, [self.rates(x, "Q", "W")], self.config["client.epochs"])
        return x, self.change(x)

    def fedapm(self, x, draws, user):
        R, S, decay = (self.config[f"admm.{key}"] for key in ("penalty", "proximity", "weight_decay"))
        start, y, z = x["p"], self.y[user], self.z[user]

        def augmented(x):
            return {name: R * (gap + y[name]) + decay * x[name] for name, gap in self.change(x).items()}

        epochs = self.config["private.epochs"]
        x = self.train(x, draws, [self.rates(x, "p")], epochs, added=lambda x: {"p": S * (x["p"] - start)})
        x = self.train(x, draws, [self.rates(x, "Q", "W")], self.config["client.epochs"], added=augmented)
        y |= {name: y[name] + gap for name, gap in self.change(x).items()}
        upload = {name: x[name] + y[name] - z[name] for name in z}
        z |= {name: z[name] + sent for name, sent in self.clipped(upload).items()}
        self.measures.setdefault("primal_residual", []).append(norm(self.change(x).values()))
        return x, upload

    def pfedrec(self, x, draws, user):
        rate = self.config["client.lr"]
        turns = [{"p": rate}, {"Q": rate * self.config["table.lr_scale"] * self.data.items}]
        x = self.train(x, draws, turns, self.config["client.epochs"])
        return x, self.change(x)

    def fedrecgel(self, x, draws, user):
        batches = list(draws.batches(1, self.config["client.batch_size"]))

        def gradient(x):
            parts = [self.loss_and_gradients(x, batch, draws.history)[1] for batch in batches]
            return {name: sum(part[name] for part in parts) for name in x}

        base = gradient(x)
        shared, private = (gradient(x | self.uphill(x, base, x, side)) for side in ("shared", "private"))
        optimizer = self.moments.setdefault(user, self.optimizer("p", self.config["client.lr"]))
        return x | {"p": optimizer.step(x["p"], private["p"])}, {name: -shared[name] for name in self.shared}

    central_mf = fedrecgel

    def scaffold(self, x, draws, user):
        own, rates, epochs = self.own_c[user], self.rates(x, "Q", "W", "p"), self.config["client.epochs"]
        x = self.train(x, draws, [rates], epochs, added=lambda x: {name: self.c[name] - own[name] for name in own})
        steps = epochs * -(-len(draws.examples) // self.config["client.batch_size"])
        share = round(self.config["participation"] * self.data.users) / self.data.users
        upload = self.change(x)
        upload |= {f"c {n}": share * (-self.c[n] - upload[n] / (steps * rates[n])) for n in own}
        own |= {name: own[name] + self.clipped(upload)[f"c {name}"] / share for name in own}
        return x, upload

    def fedrap(self, x, draws, user):
        config, dim = self.config, x["Q"].shape[1]
        table = config["rap.table_lr"]
        rates = {"p": config["client.lr"], "Q": table, "D": table * config["rap.private_scale"]}
        for step, batch in enumerate(draws.batches(config["client.epochs"], config["client.batch_size"])):
            g = self.loss_and_gradients(x, batch, draws.history)[1]
            share = np.bincount(batch[:, 0], minlength=self.data.items)[:, None] / len(batch) / dim
            if config["rap.penalty"] == "table":
                share = np.tanh((self.rounds + 1) / 10) / x["Q"].size
            apart = 2 * config["rap.difference"] * share * (x["D"] - x["Q"])
            g["Q"], g["D"] = g["Q"] + config["rap.sparsity"] * share * np.sign(x["Q"]) + apart, g["D"] - apart
            shrink = config["rap.step_decay"] ** step * config["rap.round_decay"] ** self.rounds
            decay = {name: config["private.weight_decay" if name == "p" else "rap.weight_decay"] for name in rates}
            x = {name: x[name] - shrink * rate * (g[name] + decay[name] * x[name]) for name, rate in rates.items()}
        return x, self.change(x)

    def gpfedrec(self, x, draws, user):
        def pull(x):
            return {"Q": 2 * self.config["graph.pull"] * (x["Q"] - x["R"]) / x["Q"].size}

        rates = self.rates(x, "W", "p") | {
            "Q": self.config["client.lr"] * self.config["graph.table_scale"] * self.data.items
        }
        x = self.train(x, draws, [rates], self.config["client.epochs"], added=pull)
        return x, self.change(x)

    def link(self, cohort):
        """GPFedRec's server, with plain averaging."""
        tables = np.stack([self.copies[user]["Q"] for user in cohort])
        units = tables.reshape(len(cohort), -1) / np.linalg.norm(tables, axis=(1, 2))[:, None]
        distance = 1 - units @ units.T
        for i, user in enumerate(cohort):
            neighbours = distance[i] > distance.mean()
            self.private[user]["R"] = tables[neighbours].mean(axis=0) if neighbours.any() else tables[i]
        self.shared = {"Q": np.mean([self.private[user]["R"] for user in cohort], axis=0)}

    def round(self, state):
        """The round that the engine runs from `state`, of which only the random streams are read. Its measures."""
        config, data, self.measures = self.config, self.data, {"loss": []}
        self.rounds = int(state.round)
        size = round(config["participation"] * data.users)
        cohort = np.flatnonzero(
            in_cohort(round_streams(state.seed, state.round).cohort, jnp.arange(data.users), size, data.users)
        )
        weight = data.train.sizes if config.get("server.weights") == "size" else np.ones(data.users)
        totals, touched = dict.fromkeys(self.shared, 0), np.zeros((data.items, 1))
        for user in cohort:
            draws = self.draws = Draws(state, data, config, user)
            self.history = data.train[user]
            x, upload = getattr(self, self.name.replace("-", "_"))(self.shared | self.private[user], draws, user)
            self.measures["loss"].append(self.loss_and_gradients(x, draws.examples, draws.history)[0])
            self.private[user] = {name: x[name] for name in self.private[user]}
            self.copies[user] = {name: x[name] for name in self.shared}
            totals = {name: totals.get(name, 0) + weight[user] * sent for name, sent in self.clipped(upload).items()}
            touched[np.unique(draws.items)] += weight[user]
        if self.name == "gpfedrec":
            self.link(cohort)
        elif self.shared:
            over = weight.sum() if config["server.average"] == "population" else weight[cohort].sum()
            rows = {"Q": np.maximum(touched, 1)} if config["server.average"] == "touched" else {}
            before, totals = self.shared, self.noisy(totals, state, size)
            gradients = {name: -totals[name] / rows.get(name, over) for name in before}
            if self.prior is not None:
                gradients["Q"] += self.follow_counts(totals["counts"] / over)
            self.shared = {name: self.server[name].step(u, gradients[name]) for name, u in before.items()}
            self.c = {name: c + totals.get(f"c {name}", 0) / over for name, c in self.c.items()}
        if self.name == "fedapm":
            self.measures["dual_residual"] = config["admm.penalty"] * norm(self.change(before).values())
        return {name: np.mean(values) for name, values in self.measures.items()}

    def noisy(self, totals, state, cohort):
        if "privacy.mechanism" not in self.config:  # a centralised reference
            return totals
        ends = np.cumsum([x.size for x in totals.values()])
        key = noise_key(state, self.data)
        scale = self.config.get("privacy.noise", 0)
        if self.config["privacy.mechanism"] == "laplace":
            noise = pooled(key, (int(ends[-1]),), float(scale), cohort)
        else:
            draws = cohort if self.config["privacy.mechanism"] == "gaussian" else 1
            noise = scale * np.sqrt(draws) * jax.random.normal(key, (int(ends[-1]),))
        parts = np.split(np.asarray(noise), ends[:-1])
        return {name: x + part.reshape(x.shape) for (name, x), part in zip(totals.items(), parts, strict=True)}

    def scores(self, user):
        self.history = self.data.train[user]
        own = self.copies.get(user, {}) if self.config.get("eval.table") == "local" else {}
        return self.forward(self.shared | own | self.private[user])[0]


pooled = jax.jit(pooled_laplace_noise, static_argnums=1)
