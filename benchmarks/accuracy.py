"""Each method on ML-100K with seed 0, and PFedCLR's `paper` preset under both protocols.

FEDJAX_REC_DATA=... python benchmarks/accuracy.py
"""

from measure import print_table

import fedjax_rec as fr

TUNED = [
    ("calibrated-sam", {}),
    ("calibrated-sam", {"privacy.noise": 0}),
    ("pfedclr", {}),
    ("fedmf", {}),
    ("local", {}),
]
PAPER = [("pfedclr", {"protocol": protocol}) for protocol in ("published", "strict")]


def main():
    fr.use_all_cores()
    data = fr.load("ml-100k")
    for preset, cases in (("tuned", TUNED), ("paper", PAPER)):
        rows = []
        for method, keys in cases:
            result = fr.run(method, data, keys, preset=preset)
            label = ", ".join(f"`{text}`" for text in (method, *(f"{key}={value}" for key, value in keys.items())))
            rows.append([label, *(f"{result.test[m]:.3f} ± {result.standard_error[m]:.3f}" for m in result.test)])
        rows.append(["popularity", *(f"{value:.3f}" for value in result.baselines["popularity"].values())])
        print_table([f"Preset `{preset}`", *result.test], rows)


if __name__ == "__main__":
    main()
