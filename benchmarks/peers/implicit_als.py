"""implicit's ALS on Steam: with its defaults, and with the best of a grid. It prints the shares of last items found.

The grid is chosen on the test players themselves, which favours the peer.
"""

import itertools
import json
import sys
import time

import implicit
import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits


def matrix(players, items):
    rows = np.arange(len(players)).repeat([len(each) for each in players])
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, np.concatenate(players))), (len(players), items))


def main(path):
    with open(path) as file:  # noqa: PTH123
        train, test, items = json.load(file)
    known, given = matrix(train, items), matrix([each[:-1] for each in test], items)

    def score(**settings):
        model = implicit.als.AlternatingLeastSquares(num_threads=1, random_state=0, use_gpu=False, **settings)
        model.fit(known, show_progress=False)
        hits, times = 0, []
        for number, player in enumerate(test):
            history, start = given[number], time.process_time()
            ranked, _ = model.recommend(0, history, N=10, recalculate_user=True)
            times.append(time.process_time() - start)
            hits += player[-1] in ranked
        return {"share": hits / len(test), "call_s": float(np.median(times)), "settings": settings}

    grid = itertools.product((16, 32, 64), (10, 30, 100), (2, 5))
    tuned = [score(factors=factors, regularization=ridge, alpha=alpha) for factors, ridge, alpha in grid]
    return {"version": implicit.__version__, "default": score(), "tuned": max(tuned, key=lambda each: each["share"])}


if __name__ == "__main__":
    with threadpool_limits(1):
        print(json.dumps(main(sys.argv[1])))
