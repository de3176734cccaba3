"""`fcf` and the default method, with no tuning, on Gowalla and Amazon Sports.

FEDJAX_REC_DATA=... python benchmarks/real_scale.py
"""

from measure import command, print_table

METHODS = {"`fcf`": {"method": "fcf", "eval.every": 5}, "`calibrated-sam`": {"eval.every": 25}}
METRICS = {"gowalla": ["full_recall@20", "full_ndcg@20"], "amazon-sports": ["full_hr@10", "full_ndcg@10"]}


def main():
    rows = []
    for name, metrics in METRICS.items():
        summaries = [command("run", {"data": name} | keys).summary for keys in METHODS.values()]
        for metric in metrics:
            ours = (f"{x['test'][metric]:.4f} ± {x['standard_error'][metric]:.4f}" for x in summaries)
            rows.append([name, f"`{metric}`", *ours, f"{summaries[0]['baselines']['popularity'][metric]:.4f}"])
    print_table(["Data", "Test metric", *METHODS, "Popularity"], rows)


if __name__ == "__main__":
    main()
