"""FedRecGEL at preset `paper`, written with FedJAX's `for_each_client`. It is run like fedjax_peer.py.

A client's samples are one batch, padded to a power of two, which is faster there than a step for each 128.
"""

import itertools
import json
import sys
import time

import fedjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer_data import Clients

DIM, MLP_DIM, LAYERS, BLOCK, RHO, PARTICIPATION = 32, 128, (128, 64, 32), 128, 0.02, 0.1
CLIENT, SERVER = fedjax.optimizers.adam(0.1), fedjax.optimizers.adam(0.001)
ADD = jax.jit(lambda total, more: jax.tree.map(jnp.add, total, more), donate_argnums=0)


def score(shared, p, items):
    rows = shared["Q"][items]
    x = rows[:, DIM:] @ shared["kernels"][0] + p[DIM:] @ shared["user"] + shared["biases"][0]
    for kernel, bias in zip(shared["kernels"][1:], shared["biases"][1:], strict=True):
        x = jax.nn.relu(x) @ kernel + bias
    return x[:, 0] + rows[:, :DIM] @ (shared["product"] * p[:DIM])


def loss(shared, p, batch):
    return batch["weight"] @ optax.sigmoid_binary_cross_entropy(score(shared, p, batch["item"]), batch["label"])


def uphill(x, gradient):
    return optax.tree.add_scale(x, RHO / (optax.tree.norm(gradient) + 1e-12), gradient)


def client_init(shared, private):
    return shared, private


def client_step(state, batch):
    shared, (moments, p) = state
    base = jax.grad(loss, argnums=(0, 1))(shared, p, batch)
    upload = jax.grad(loss)(uphill(shared, base[0]), p, batch)
    return upload, CLIENT.apply(jax.grad(loss, argnums=1)(shared, uphill(p, base[1]), batch), moments, p)


def one_batch(samples, rng):
    size = len(samples["item"])
    order, last = rng.permutation(size), (size - 1) // BLOCK * BLOCK
    batch = {name: column[order] for name, column in samples.items()}
    batch["weight"] = np.where(np.arange(size) < last, 1 / BLOCK, 1 / (size - last)).astype(np.float32)
    return {name: np.pad(x, (0, max(2 ** (size - 1).bit_length(), 32) - size)) for name, x in batch.items()}


def start_shared(items, rng):
    def normal(scale, *shape):
        return jnp.asarray(scale * rng.standard_normal(shape, np.float32))

    widths = (MLP_DIM, *LAYERS, 1)
    return {
        "Q": normal(0.01, items, DIM + MLP_DIM),
        "kernels": [normal(rows**-0.5, rows, columns) for rows, columns in itertools.pairwise(widths)],
        "user": normal(MLP_DIM**-0.5, MLP_DIM, LAYERS[0]),
        "biases": [jnp.zeros(width) for width in widths[1:]],
        "product": jnp.ones(DIM),
    }


def main(path, rounds):
    data, rng = Clients(path), np.random.default_rng(0)
    items = data.items
    batches = [one_batch(data.samples(user, rng), rng) for user in range(len(data))]
    vectors = 0.01 * rng.standard_normal((len(batches), DIM + MLP_DIM), np.float32)
    private = [(CLIENT.init(p), jnp.asarray(p)) for p in vectors]
    shared = start_shared(items, rng)
    moments = SERVER.init(shared)
    train, scores = fedjax.for_each_client(client_init, client_step, lambda _, state: state), jax.jit(score)

    for _ in range(rounds):
        start, total = time.perf_counter(), None
        cohort = rng.choice(len(private), round(PARTICIPATION * len(private)), replace=False)
        for user, (upload, own) in train(shared, ((u, [batches[u]], private[u]) for u in cohort)):
            private[user] = own
            total = upload if total is None else ADD(total, upload)
        before = shared
        moments, shared = jax.block_until_ready(SERVER.apply(optax.tree.scale(1 / len(cohort), total), moments, shared))
        seconds = time.perf_counter() - start

        losses, hits = [], []
        for user in cohort:
            batch = batches[user]
            each = optax.sigmoid_binary_cross_entropy(scores(before, private[user][1], batch["item"]), batch["label"])
            losses.append(np.asarray(each)[batch["weight"] > 0].mean())
        for (_, p), held_out, candidates in zip(private, data.held_out, data.candidates, strict=True):
            ranked = np.asarray(scores(shared, p, np.append(held_out, candidates)))
            hits.append((ranked[1:] >= ranked[0]).sum() < 10)
        print(json.dumps({"seconds": seconds, "loss": float(np.mean(losses)), "hr@10": np.mean(hits)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[2], int(sys.argv[3]))
