"""What the peers of `beside_peers.py` share: the clients' samples, and the line of JSON that reports a round."""

import json

import numpy as np

DIM, RATE, EPOCHS, BATCH, NEGATIVES = 16, 0.01, 10, 256, 4


class Clients:
    def __init__(self, path):
        data = dict(np.load(path))
        self.items, self.held_out, self.candidates = int(data["items"]), data["held_out"], data["candidates"]
        self.histories, self.avoids = (np.split(data[x], data[f"{x}_starts"][1:-1]) for x in ("train", "avoid"))

    def __len__(self):
        return len(self.histories)

    def samples(self, user, rng):
        """The history and fresh negatives, with their labels."""
        history, avoid = self.histories[user], self.avoids[user]
        ranks = rng.integers(self.items - len(avoid), size=NEGATIVES * len(history))
        negatives = ranks + np.searchsorted(avoid - np.arange(len(avoid)), ranks, side="right")
        item = np.concatenate([history, negatives]).astype(np.int32)
        return {"item": item, "label": (np.arange(len(item)) < len(history)).astype(np.float32)}

    def judged(self, user, samples, scores):
        """A client's loss on its samples, and whether its held-out item is in the top 10, from `[items]` scores."""
        own = scores[samples["item"]]
        loss = np.mean(np.logaddexp(0, own) - samples["label"] * own)
        return float(loss), float((scores[self.candidates[user]] >= scores[self.held_out[user]]).sum() < 10)


def batches(samples, rng):
    """Every epoch's, each in a new order."""
    for _ in range(EPOCHS):
        order = rng.permutation(len(samples["item"]))
        for start in range(0, len(order), BATCH):
            yield [samples[name][order[start : start + BATCH]] for name in ("item", "label")]


def report(seconds, judged):
    loss, hit_rate = np.mean(judged, axis=0)
    print(json.dumps({"seconds": seconds, "loss": loss, "hr@10": hit_rate}), flush=True)
