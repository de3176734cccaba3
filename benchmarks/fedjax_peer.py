"""FedMF and PFedCLR at preset `paper`, written with FedJAX's `for_each_client`.

`beside_peers.py` runs this in an environment of its own:  fedjax_peer.py METHOD DATA.npz ROUNDS.
It prints one line of JSON a round. Scoring is left out of the time, as it is on our side.
"""

import functools
import sys
import time

import fedjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer_data import BATCH, DIM, EPOCHS, RATE, Clients, report

RANK = 2
OPTIMIZER = fedjax.optimizers.adam(RATE)
# fedjax.tree_util.tree_mean calls jax.tree_map, which JAX has removed.
ADD = jax.jit(jnp.add, donate_argnums=0)


def plain_score(params, items):
    return params["Q"][items] @ params["p"]


def buffered_score(params, items):
    return (params["Q"][items] + params["A"][items] @ params["B"]) @ params["p"]


def local_training(names, score):
    """A `for_each_client` that trains `names`, and gives all the parameters and the catalogue's scores."""

    def loss(moving, frozen, batch):
        losses = optax.sigmoid_binary_cross_entropy(score(frozen | moving, batch["item"]), batch["label"])
        return losses.mean(where=batch[fedjax.EXAMPLE_MASK_KEY])

    def client_init(shared, private):
        frozen = shared | private
        moving = {name: frozen.pop(name) for name in names}
        return moving, frozen, OPTIMIZER.init(moving)

    def client_step(state, batch):
        moving, frozen, optimizer = state
        optimizer, moving = OPTIMIZER.apply(jax.grad(loss)(moving, frozen, batch), optimizer, moving)
        return moving, frozen, optimizer

    def client_final(shared, state):
        params = state[0] | state[1]
        return params, score(params, slice(None))

    return fedjax.for_each_client(client_init, client_step, client_final)


def batches(samples, rng):
    for _ in range(EPOCHS):
        order = rng.permutation(len(samples["item"]))
        shuffled = fedjax.ClientDataset({name: column[order] for name, column in samples.items()})
        yield from shuffled.padded_batch(batch_size=BATCH)


def main(method, path, rounds):
    data, rng = Clients(path), np.random.default_rng(0)
    items = data.items

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    table, private = normal(items, DIM), [{"p": normal(DIM)} for _ in range(len(data))]
    if method == "pfedclr":
        private = [own | {"A": jnp.zeros((items, RANK)), "B": normal(RANK, DIM)} for own in private]
        first, second = local_training("Q", plain_score), local_training("pAB", buffered_score)
    else:
        first, second = local_training("Qp", plain_score), None

    def uploads(table, samples, scores):
        clients = ((user, batches(samples[user], rng), {"p": own["p"]}) for user, own in enumerate(private))
        trained = first({"Q": table}, clients)
        if second:
            clients = ((u, batches(samples[u], rng), private[u] | params) for u, (params, _) in trained)
            trained = second({}, clients)
        for user, (params, scores[user]) in trained:
            copy = params.pop("Q")
            private[user] = params
            yield copy

    for _ in range(rounds):
        start, scores = time.perf_counter(), {}
        samples = [data.samples(user, rng) for user in range(len(data))]
        total = functools.reduce(ADD, uploads(table, samples, scores))
        table = jax.block_until_ready(total / len(private))
        seconds = time.perf_counter() - start
        report(seconds, [data.judged(user, own, np.asarray(scores[user])) for user, own in enumerate(samples)])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
