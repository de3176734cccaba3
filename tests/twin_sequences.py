"""The next-item methods in NumPy float64, a step at a time, with no mask and no padding."""

import numpy as np
from scipy.special import expit, logsumexp, softmax


def dense(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def layer_norm(weights, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-6) * weights["scale"] + weights["bias"]


def sasrec(params, items, config):
    weights, dim, heads = params["W"]["params"], config["model.dim"], config["model.heads"]
    x = params["Q"][items] * np.sqrt(dim) + weights["positions"][: len(items)]
    for i in range(config["model.blocks"]):
        mixed = dense(weights[f"attention {i}"], layer_norm(weights[f"norm {i} a"], x))
        q, k, v = mixed.reshape(len(items), 3, heads, -1).transpose(1, 2, 0, 3)
        attended = [
            np.hstack([softmax(k[h, : t + 1] @ q[h, t] / np.sqrt(dim / heads)) @ v[h, : t + 1] for h in range(heads)])
            for t in range(len(items))
        ]
        x = x + dense(weights[f"output {i}"], np.array(attended))
        hidden = dense(weights[f"hidden {i}"], layer_norm(weights[f"norm {i} b"], x))
        x = x + dense(weights[f"return {i}"], np.maximum(hidden, 0))
    return params["Q"] @ layer_norm(weights["norm"], x[-1])


def hstu(params, items, config):
    weights, dim, heads = params["W"]["params"], config["model.dim"], config["model.heads"]
    rows = params["Q"] / np.linalg.norm(params["Q"], axis=1, keepdims=True)
    plain = {"scale": 1, "bias": 0}
    x = rows[items] * np.sqrt(dim) + weights["positions"][: len(items)]
    for i in range(config["model.blocks"]):
        mixed = silu(layer_norm(plain, x) @ weights[f"attention {i}"]["kernel"])
        _, v, q, k = mixed.reshape(len(items), 4, heads, -1).transpose(1, 2, 0, 3)
        bias = weights[f"distances {i}"]
        attended = [
            np.hstack([silu(k[h, : t + 1] @ q[h, t] + bias[t::-1]) @ v[h, : t + 1] for h in range(heads)])
            for t in range(len(items))
        ]
        gated = layer_norm(plain, np.array(attended) / config["sequence.window"]) * mixed[:, :dim]
        x = x + dense(weights[f"output {i}"], gated)
    return rows @ x[-1] / np.linalg.norm(x[-1]) / config["hstu.temperature"]


def silu(x):
    return x * expit(x)


def gru4rec(params, items, config):
    weights, dim = params["W"]["params"], config["model.dim"]
    state = np.zeros(dim)
    for item in items:
        given = dense(weights["input"], params["Q"][item] * np.sqrt(dim)).reshape(3, dim)
        own = (state @ weights["recurrent"]).reshape(3, dim)
        reset, keep = expit(given[:2] + own[:2])
        state = keep * state + (1 - keep) * np.tanh(given[2] + reset * own[2])
    return params["Q"] @ layer_norm(weights["norm"], dense(weights["output"], state))


def fpmc(params, items, config):
    rows = params["R"][items] * np.sqrt(config["model.dim"])
    decays = [0.5 ** (np.arange(len(items))[::-1] / half_life) for half_life in (0.5, 3, 20)]
    sums = np.hstack([decay @ rows / np.linalg.norm(decay) for decay in decays])
    return params["Q"] @ dense(params["W"]["params"]["mix"], sums) + params["b"]


SCORES = {"sasrec": sasrec, "hstu": hstu, "gru4rec": gru4rec, "fpmc": fpmc}


def summed_loss(method, params, timeline, config):
    """Over the latest stretch, where the rivals are its later items and all that are not in the history."""
    stretch = timeline[-config["sequence.window"] - 1 :]
    others = np.setdiff1d(np.arange(len(params["Q"])), timeline)
    total = 0.0
    for t in range(1, len(stretch)):
        scores = SCORES[method](params, stretch[:t], config)
        total += logsumexp(scores[[*stretch[t:], *others]]) - scores[stretch[t]]
    return total
