"""The tables of features, new items and ratings.

    FEDJAX_REC_DATA=... python benchmarks/features.py [new] [warm] [ratings] [decoys] [gender] [speed]

Each run is saved under runs/features as it ends, so the same command continues after an interruption.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import command, print_machine, print_table

import fedjax_rec as fr

FOLDER = Path(os.environ.get("FEDJAX_REC_DATA", "."))
TAGS = {"data": FOLDER / "citeulike-cold", "data.item_features": FOLDER / "citeulike-features/tags.csv"}
ATTRIBUTES = {"data": "amazon-sports", "data.item_features": FOLDER / "amazon-sports-features/item2attributes.json"}
NEW = {
    "citeulike": TAGS | {"eval.items": "new", "eval.k": 20},
    "amazon": ATTRIBUTES | {"data.split": "new-items", "eval.k": 20},
}
RATINGS = {"data.feedback": "ratings", "data.split": "ratio", "data.time_column": "none"}
TURNS = 2


def plain(*methods):
    return {method: {"method": method} for method in methods}


def swept(name, keys, settings, study=fr.sweep, **options):
    return study(**keys, settings=settings, out=f"runs/features/{name}", resume=True, **options)


def new():
    tables = [swept(f"new-{name}", keys, plain("content", "fedfm", "ifedrec")) for name, keys in NEW.items()]
    print(fr.report(*tables, metrics=["full_hr@20", "full_ndcg@20"], digits=3).text())


def warm():
    """`fedfm` with features, beside the same method with one feature that every item has."""
    for name, keys, seeds in (("ml-100k", {"data": "ml-100k"}, 3), ("amazon", ATTRIBUTES, 1)):
        alike = {"data.item_features": dict.fromkeys(fr.load(keys["data"]).item_ids, "item"), "fm.dropout": 0}
        settings = {"with features": {}, "without": alike | {"data.user_features": "none"}}
        table = swept(f"warm-{name}", keys | {"method": "fedfm"}, settings, seeds=seeds)
        print(fr.report(table, metrics=["full_hr@10", "full_ndcg@10"]).text())


def ratings():
    settings = plain("ials", "fedmf") | {f"fedrec, ρ = {x}": {"method": "fedrec", "client.decoys": x} for x in (0, 1)}
    settings["fedrec, ρ = 1, paper"] = {"method": "fedrec", "preset": "paper"}
    names = "ml-100k", "filmtrust", "ml-latest-small"
    tables = [swept(f"ratings-{name}", RATINGS | {"data": name}, settings, seeds=3) for name in names]
    print(fr.report(*tables, metrics=["rmse", "mae"], digits=3, spread="none").text())
    print(tables[0].by_group("gender").round(3).to_string())


def decoys():
    settings = {f"ρ = {x}": {"client.decoys": x} for x in (0, 1, 3)}
    settings["ρ = 3, mean targets"] = {"client.decoys": 3, "fedrec.predict_from": 1e9}
    settings["ρ = 3, mean targets, the same in every round"] = settings["ρ = 3, mean targets"] | {
        "client.resample": False
    }
    table = swept(
        "decoys", RATINGS | {"data": "ml-100k", "method": "fedrec", "preset": "paper"}, settings, fr.privacy.audit
    ).table
    columns = ["rmse", "precision_first", "precision", "precision_rounds", "precision_popularity"]
    print_table(["Decoys", *columns], table[["name", *columns]].round(3).to_numpy())


def gender():
    central = {"privacy.mechanism": "central-gaussian", "privacy.clip": 0.1, "privacy.epsilon_total": 8}
    settings = plain("fedfm", "fedmf", "calibrated-sam") | {"fedfm, central ε = 8": {"method": "fedfm"} | central}
    keys = {"data": "ml-100k", "audit.feature": "gender", "audit.rounds": 1}
    table = swept("gender", keys, settings, fr.privacy.audit).table
    columns = ["feature_auc", "feature_accuracy", "feature_accuracy_no_upload"]
    print_table(["Method", *columns], table[["name", *columns]].round(3).to_numpy())


def speed():
    """Each item has 20 of 1,000 tags. Both methods draw as many samples, and take the same steps on them."""
    rows = []
    rng = np.random.default_rng(0)
    large = {"data": "synthetic", "data.clients": 20_000, "data.items": 10_000}
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in (("ML-100K", {"data": "ml-100k"}), ("20,000 synthetic clients", large)):
            ids = fr.load(config=data).item_ids
            tags = ["|".join(map(str, rng.choice(1000, 20, replace=False))) for _ in ids]
            pd.DataFrame({"item": ids, "tags": tags}).to_csv(file := Path(scratch, "tags.csv"), index=False)
            for dim, epochs in ((64, 1), (16, 5)):
                keys = data | {"model.dim": dim, "client.epochs": epochs, "client.loss": "bce"}
                keys |= {"engine.classes": 3, "engine.tile": 0}  # `fedfm` has no tiles
                keys |= {"client.lr": 1, "server.optimizer": "adam", "server.lr": 0.02, "rounds": 10, "eval.users": 100}
                pair = {"method": "fedmf"}, {"method": "fedfm", "data.item_features": file}
                turns = [[command("run", keys | x, cache=scratch).round_s for x in pair] for _ in range(TURNS)]
                fedmf, fedfm = map(statistics.median, zip(*turns, strict=True))
                rows.append([name, dim, epochs, f"{fedmf:.3f} s", f"{fedfm:.3f} s", f"{fedfm / fedmf:.2f}×"])
    print_table(["Data", "model.dim", "client.epochs", "`fedmf`", "`fedfm`", "Ratio"], rows)


if __name__ == "__main__":
    fr.use_all_cores()
    print_machine()
    TABLES = {table.__name__: table for table in (new, warm, ratings, decoys, gender, speed)}
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
