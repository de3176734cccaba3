"""The twin's scorers, with gradients by hand. Parameters are one flat dictionary of float64 arrays."""

import numpy as np

W = "W/params/"


def dot(x):
    """Like each scorer, it gives the catalogue's scores and a function from their slopes to the gradients."""
    return x["Q"] @ x["p"], lambda slope: {"Q": np.outer(slope, x["p"]), "p": x["Q"].T @ slope}


def linear_layer(x):
    scores, back = dot(x | {"p": x["p"][:-1]})
    return scores + x["p"][-1], lambda slope: back(slope) | {"p": np.append(back(slope)["p"], slope.sum())}


def mlp(x):
    layers = ["items", *sorted(name.split("/")[2] for name in x if name.startswith(W + "hidden") and "bias" in name)]
    layers.append("output")
    kernels = [x[f"{W}{layer}/kernel"] for layer in layers]
    kernels[0] = np.vstack([x[W + "user/kernel"], kernels[0]])
    inputs = [np.hstack([np.tile(x["p"], (len(x["Q"]), 1)), x["Q"]])]
    for layer, kernel in zip(layers, kernels, strict=True):
        output = inputs[-1] @ kernel + x[f"{W}{layer}/bias"]
        inputs.append(np.maximum(output, 0))

    def back(slope):
        g, delta, dim = {}, slope[:, None], len(x["p"])
        for i, layer in reversed(list(enumerate(layers))):
            g[f"{W}{layer}/kernel"], g[f"{W}{layer}/bias"] = inputs[i].T @ delta, delta.sum(axis=0)
            delta = delta @ kernels[i].T * (inputs[i] > 0 if i else 1)
        g[W + "user/kernel"], g[W + "items/kernel"] = np.split(g[W + "items/kernel"], 2)
        return g | {"p": delta[:, :dim].sum(axis=0), "Q": delta[:, dim:]}

    return output[:, 0], back


def neumf(x):
    weights = x[W + "product"]
    dim = len(weights)
    p, Q = x["p"][:dim], x["Q"][:, :dim]
    tower, tower_back = mlp(x | {"p": x["p"][dim:], "Q": x["Q"][:, dim:]})

    def back(slope):
        g = tower_back(slope)
        g["p"], g["Q"] = np.append(slope @ Q * weights, g["p"]), np.hstack([np.outer(slope, p * weights), g["Q"]])
        return g | {W + "product": slope @ Q * p}

    return (Q * p) @ weights + tower, back


def with_factors(scorer, x, by_rank):
    """Score with AB added to each matrix that has factors, over their rank if `by_rank`."""
    pairs = {"Q": ("A", "B")} if "A" in x else {}
    pairs |= {"W" + n[7:-2]: (n, n[:-1] + "B") for n in x if n.startswith("factors") and n.endswith("/A")}
    scale = {name: 1 / len(x[b]) if by_rank else 1 for name, (_, b) in pairs.items()}
    scores, whole_back = scorer(x | {name: x[name] + scale[name] * x[a] @ x[b] for name, (a, b) in pairs.items()})

    def back(slope):
        g = whole_back(slope)
        for name, (a, b) in pairs.items():
            g[a], g[b] = scale[name] * g[name] @ x[b].T, scale[name] * x[a].T @ g[name]
        return g

    return scores, back


SCORERS = {"dot": dot, "mlp": mlp, "neumf": neumf, None: linear_layer}
