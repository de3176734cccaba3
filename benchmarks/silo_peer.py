"""`fedmf` on silos, in FedJAX or in a plain PyTorch loop:  silo_peer.py fedjax|torch DATA.npz ROUNDS.

A silo takes one epoch of Adam on batches of interactions, each with its negatives, and the server steps on the mean
change. It prints one line of JSON a round. The loss is that of the last step, so no time goes into measuring.
"""

import json
import sys
import time

import numpy as np

NEGATIVES = 4


class Silo:
    def __init__(self, data, number):
        users = np.flatnonzero(data["silo_of"] == number)
        histories = [data["train"][data["starts"][user] : data["starts"][user + 1]] for user in users]
        self.users, self.items = len(users), int(data["items"])
        self.user = np.repeat(np.arange(len(users), dtype=np.int32), list(map(len, histories)))
        self.item = np.concatenate(histories)
        free = np.ones((self.users, self.items), bool)
        free[self.user, self.item] = False
        self.free, self.free_count = np.argsort(~free, axis=1, kind="stable").astype(np.int32), free.sum(axis=1)

    def epoch(self, rng):
        """In a new order: each interaction's user, and its item followed by fresh negatives."""
        order = rng.permutation(len(self.item))
        user = self.user[order]
        ranks = (rng.random((len(user), NEGATIVES), np.float32) * self.free_count[user, None]).astype(np.int32)
        return user, np.column_stack([self.item[order], self.free[user[:, None], ranks]])


def with_fedjax(data, silos, rng):
    import fedjax
    import jax
    import jax.numpy as jnp
    import optax

    optimizer = fedjax.optimizers.adam(float(data["rate"]))
    labels, decay = np.eye(1 + NEGATIVES, dtype=np.float32)[0], float(data["decay"])

    def loss(params, batch):
        p = params["p"][batch["user"]]
        losses = optax.sigmoid_binary_cross_entropy(jnp.einsum("bid,bd->bi", params["Q"][batch["items"]], p), labels)
        return (losses.mean(axis=1) + decay / 2 * (p * p).sum(axis=1)).mean(where=batch[fedjax.EXAMPLE_MASK_KEY])

    def start(Q, p):
        params = {"Q": Q, "p": p}
        return params, optimizer.init(params), jnp.zeros(())

    def step(state, batch):
        value, gradient = jax.value_and_grad(loss)(state[0], batch)
        moments, params = optimizer.apply(gradient, state[1], state[0])
        return params, moments, value

    train = fedjax.for_each_client(start, step, lambda Q, state: (state[0], state[2]))

    def batches(silo):
        user, items = silo.epoch(rng)
        return fedjax.ClientDataset({"user": user, "items": items}).padded_batch(batch_size=int(data["batch"]))

    def round(Q, vectors):
        found = dict(train(Q, ((number, batches(silo), vectors[number]) for number, silo in enumerate(silos))))
        return [(np.asarray(x["Q"]), x["p"], float(value)) for x, value in found.values()]

    return round


def with_torch(data, silos, rng):
    import torch

    labels, size = torch.eye(1 + NEGATIVES)[0], int(data["batch"])

    def train(silo, Q, p):
        Q, p = (torch.tensor(x, requires_grad=True) for x in (Q, p))
        optimizer = torch.optim.Adam([Q, p], float(data["rate"]), fused=True)
        user, items = (torch.from_numpy(x).split(size) for x in silo.epoch(rng))
        for own, rows in zip(user, items, strict=True):
            vectors = torch.nn.functional.embedding(own, p)
            scores = (torch.nn.functional.embedding(rows, Q) * vectors[:, None]).sum(dim=2)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels.expand_as(scores))
            loss = loss + float(data["decay"]) / 2 * vectors.square().sum(dim=1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return Q.detach().numpy(), p.detach().numpy(), loss.item()

    return lambda Q, vectors: [train(silo, Q, p) for silo, p in zip(silos, vectors, strict=True)]


def main(library, path, rounds):
    data, rng = dict(np.load(path)), np.random.default_rng(0)
    silos = [Silo(data, number) for number in range(data["silo_of"].max() + 1)]
    Q, *vectors = (
        0.1 * rng.standard_normal((x, int(data["dim"])), np.float32)
        for x in (int(data["items"]), *(s.users for s in silos))
    )
    round = {"fedjax": with_fedjax, "torch": with_torch}[library](data, silos, rng)
    for _ in range(rounds):
        start = time.perf_counter()
        tables, vectors, losses = zip(*round(Q, vectors), strict=True)
        Q = Q + float(data["server_rate"]) * (np.mean(tables, axis=0) - Q - float(data["server_decay"]) * Q)
        print(json.dumps({"seconds": time.perf_counter() - start, "loss": np.mean(losses)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
