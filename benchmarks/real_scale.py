"""`gfcf`, `fcf` and the default method on Gowalla and Amazon Sports.

FEDJAX_REC_DATA=... python benchmarks/real_scale.py
"""

from measure import command, print_table

KEYS = {"gfcf": {}, "fcf": {"eval.every": 5}, "calibrated-sam": {"eval.every": 25}}
# The metrics, their cut-off, and the methods.
TABLES = {
    "gowalla": (["full_recall@20", "full_ndcg@20"], 20, list(KEYS)),
    "amazon-sports": (["full_hr@10", "full_ndcg@10"], 10, ["fcf", "calibrated-sam"]),
}


def main():
    for name, (metrics, k, methods) in TABLES.items():
        rows = []
        for method in methods:
            summary = command("run", {"data": name, "method": method, "eval.k": k} | KEYS[method]).summary
            scores = (f"{summary['test'][x]:.4f} ± {summary['standard_error'][x]:.4f}" for x in metrics)
            rows.append([f"`{method}`", *scores, f"{summary['bytes']['upload_per_client'] / 1e6:.3g}"])
        rows.append(["`popularity`", *(f"{summary['baselines']['popularity'][x]:.4f}" for x in metrics), ""])
        print_table([name, *metrics, "MB in an upload"], rows)


if __name__ == "__main__":
    main()
