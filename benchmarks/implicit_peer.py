"""The `implicit` package's ALS: `python implicit_peer.py DIM DATA.npz ITERATIONS` prints each iteration's seconds."""

import json
import os
import sys

import numpy as np
import scipy
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits


def main(dim, path, iterations):
    data = np.load(path)
    shape = len(data["starts"]) - 1, int(data["items"])
    matrix = scipy.sparse.csr_matrix((np.ones(len(data["train"]), np.float32), data["train"], data["starts"]), shape)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(dim, 20, alpha=7.0, iterations=iterations, num_threads=os.cpu_count())
        model.fit(matrix, show_progress=False, callback=lambda _, seconds, __: print(json.dumps({"seconds": seconds})))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
