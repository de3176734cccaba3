"""SASRec trained centrally in PyTorch: the model, the stretches and the loss of `sasrec`, on batches of users.

    python sasrec_peer.py own|shared DATA.npz EPOCHS

A softmax has negatives of each user's `own`, as ours has, or one set that the batch has `shared`.
It prints a line of JSON for each epoch.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, dim, dropout):
        super().__init__()
        self.before_attention = nn.LayerNorm(dim)
        self.attention = nn.Linear(dim, 3 * dim)
        self.output = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout))
        layers = nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim), nn.Dropout(dropout)
        self.network = nn.Sequential(*layers)

    def forward(self, x):
        one_head = self.attention(self.before_attention(x))[:, None].chunk(3, dim=-1)
        x = x + self.output(functional.scaled_dot_product_attention(*one_head, is_causal=True)[:, 0])
        return x + self.network(x)


class SASRec(nn.Module):
    def __init__(self, items, window, dim, blocks, dropout):
        super().__init__()
        self.table = nn.Embedding(items + 1, dim)
        self.positions = nn.Parameter(torch.empty(window, dim))
        layers = [Block(dim, dropout) for _ in range(blocks)]
        self.layers = nn.Sequential(nn.Dropout(dropout), *layers, nn.LayerNorm(dim))
        for weights in self.parameters():
            if weights.ndim == 2:
                nn.init.normal_(weights, std=0.02)

    def forward(self, rows):
        return self.layers(rows * rows.shape[-1] ** 0.5 + self.positions)


def stretches(data, users, rng):
    """`[users, window + 1]` items in time order, padded with the catalogue's size."""
    room = data["window"] + 1
    sizes = np.diff(data["starts"])[users]
    starts = data["starts"][users] + rng.integers(np.maximum(sizes - room, 0) + 1)
    places = np.minimum(starts[:, None] + np.arange(room), len(data["timelines"]) - 1)
    return torch.from_numpy(np.where(np.arange(room) < sizes[:, None], data["timelines"][places], data["items"])).long()


def summed_loss(model, stretch, items, softmax, negatives):
    real = stretch < items
    rows = model.table(stretch)
    queries = model(rows[:, :-1])
    has_target = real[:, 1:]
    drawn = model.table(torch.randint(items, (len(stretch), negatives) if softmax == "own" else (negatives,)))
    later = torch.ones(queries.shape[1], queries.shape[1], dtype=torch.bool).triu() & has_target[:, None]
    own = (queries @ rows[:, 1:].mT).masked_fill(~later, -1e30)
    logits = torch.cat([own, queries @ drawn.mT + np.log(items / negatives)], dim=2)
    return (logits.logsumexp(2) - own.diagonal(dim1=1, dim2=2))[has_target].sum()


def main(softmax, path, epochs):
    data = {name: x if x.ndim else x.item() for name, x in np.load(path).items()}
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = SASRec(*(data[name] for name in ("items", "window", "dim", "blocks", "dropout")))
    optimizer = torch.optim.Adam(model.parameters(), data["rate"], fused=True)
    for _ in range(int(epochs)):
        start = time.perf_counter()
        total = targets = 0
        users = rng.permutation(len(data["starts"]) - 1)
        for batch in np.array_split(users, round(len(users) / data["batch"])):
            stretch = stretches(data, batch, rng)
            loss = summed_loss(model, stretch, data["items"], softmax, data["negatives"])
            optimizer.zero_grad()
            (loss / (len(batch) * data["window"])).backward()
            optimizer.step()
            total += loss.item()
            targets += (stretch[:, 1:] < data["items"]).sum().item()
        print(json.dumps({"seconds": time.perf_counter() - start, "loss": total / targets}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
