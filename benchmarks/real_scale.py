"""The default method, with no tuning, on Gowalla and Amazon Sports.

FEDJAX_REC_DATA=... python benchmarks/real_scale.py
"""

from measure import command, print_table

METRICS = {"gowalla": ["full_recall@20", "full_ndcg@20"], "amazon-sports": ["full_hr@10", "full_ndcg@10"]}


def main():
    rows = []
    for name, metrics in METRICS.items():
        summary = command("run", {"data": name, "eval.every": 25, "eval.select": "full_ndcg"}).summary
        for metric in metrics:
            ours = f"{summary['test'][metric]:.4f} ± {summary['standard_error'][metric]:.4f}"
            rows.append([name, f"`{metric}`", ours, f"{summary['baselines']['popularity'][metric]:.4f}"])
    print_table(["Data", "Test metric", "`calibrated-sam`", "Popularity"], rows)


if __name__ == "__main__":
    main()
