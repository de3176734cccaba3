"""FedDecomp's experiments, on silos: the tables and figures of docs/papers/feddecomp.md."""

from on_silos import METRIC, NAMES, by_participation, partition, tuned_cases
from optax import tree
from page import TITLES, Page, by_seed, cell

import fedjax_rec as fr

OURS, AVERAGING = NAMES["feddecomp"], NAMES["fedmf"]
EPOCHS = 3


class FactorsLast(fr.methods.FedDecomp):
    """FedDecomp with its two steps swapped, which is PFedCLR's order."""

    name = "factors-last"

    def update(self, params, client):
        private_epochs = self.config["private.epochs"]
        shared = self.shared_optimizers() | {"p": self.user_optimizer()}
        local = client.train(params, shared, self.config["client.epochs"] - private_epochs)
        upload = {"Q": tree.sub(local["Q"], params["Q"])}
        return client.train(local, self.private_optimizers(), private_epochs), upload


def heterogeneity(page, cases):
    def gains(rival):
        return {
            f"{TITLES[name]}, α = {alpha}": 100 * (tuned["feddecomp"].scores / tuned[rival].scores - 1)
            for (name, alpha), tuned in cases.items()
        }

    claim = "It is above the baselines at any heterogeneity, by up to 4.9%"
    page.claim(claim, "% of NDCG@10 gained over FedAvg", gains("fedmf"), "+.0f", above=0)
    page.claim("It is above training alone", "% of NDCG@10 gained", gains("local"), "+.0f", above=0)


def ranks(page, data, keys):
    values = page.either([0, 1, 2, 4, 8, 16], [0, 2])
    runs = page.sweep("ranks", data, keys, grid={"buffer.rank": values})
    scores = by_seed(runs, "buffer.rank", METRIC)
    kept = runs.groupby("buffer.rank")["bytes_private_per_client"].max()
    rows = [[rank, cell(scores.loc[rank]), f"{kept[rank] / 1000:.0f}"] for rank in values]
    page.table("ranks", ["Rank", "Test NDCG@10", "kB in a silo"], rows)
    gain = {"ML-100K": scores.loc[2] - scores.loc[0]}
    page.claim("The private factors help", "NDCG@10 at rank 2, over rank 0", gain, "+.4f", above=0)


def epochs(page, data, keys):
    keys = keys | {"client.epochs": EPOCHS}
    splits = page.either(list(range(EPOCHS + 1)), [1])
    first = page.sweep("epochs", data, keys, grid={"private.epochs": splits})
    first.plot_lines("private.epochs").savefig(page.picture("epochs"))
    last = page.sweep("order", data, keys | {"method": FactorsLast, "private.epochs": 1})
    gain = {"ML-100K": by_seed(first, "private.epochs", METRIC).loc[1] - last.set_index("seed")[METRIC]}
    page.claim("Training the private factors first is better", "NDCG@10 over training them last", gain, "+.4f", above=0)


def participation(page, data, tuned):
    scores = by_seed(by_participation(page, data, tuned), ["participation", "name"], METRIC)
    rows = [
        [f"{x:.0%}", cell(scores.loc[x, OURS]), cell(scores.loc[x, OURS] - scores.loc[x, AVERAGING], "+.4f")]
        for x in scores.index.unique("participation")
    ]
    page.table("participation", ["Silos in a round", "Test NDCG@10", "Over FedAvg"], rows)


if __name__ == "__main__":
    page = Page(__file__, __doc__)
    cases = tuned_cases(page, ["local", "fedmf", "feddecomp"])
    heterogeneity(page, cases)
    unlike = partition(page, "ml-100k", "0.1")
    tuned = cases["ml-100k", "0.1"]
    ranks(page, unlike, tuned["feddecomp"].keys)
    epochs(page, unlike, tuned["feddecomp"].keys)
    participation(page, unlike, {method: tuned[method] for method in ("fedmf", "feddecomp")})
    page.write()
