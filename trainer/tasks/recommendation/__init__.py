"""The `recommendation` task. An episode is one player's items, and each item votes for those that go with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from peerloom.node.models import Session, Version
from peerloom.trainer.data.episodes import Episodes
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.solved import SolvedTask, Solver

LEFT_OUT_MAX = 8  # Of each held-out player's newest items, each of which is predicted from all the others.
HISTORY_MAX = 256  # Of a held-out player's samples.


class Recommendation(SolvedTask):
    @property
    def reads(self) -> tuple[str, ...]:
        return (self.spec.weight,) if self.spec.weight else ()

    def solve(self, episodes: Episodes) -> Solver:
        from peerloom.trainer.tasks.recommendation.ease import solve

        (target,) = self.examples.targets
        weights = episodes.rows[self.spec.weight] if self.spec.weight else None
        return solve(episodes.numbers, episodes.rows[target.name], weights, target.classes, self.solution)

    def version_of(self, solution: Mapping[str, Array]) -> Version:
        from peerloom.trainer.tasks.recommendation.graph import ranking_version

        return ranking_version(self.spec, solution)

    def measure(self, version: Version, session: Session, episodes: Episodes) -> dict[str, Array]:
        (target,) = self.spec.targets
        gains, hits = np.full((2, len(episodes)), np.nan)
        for number, whole in enumerate(episodes):
            rows = whole[-HISTORY_MAX:]
            items = rows[target].astype(np.int64)
            if len(distinct := list(dict.fromkeys(items[::-1].tolist()))) < 2:
                continue
            left_out = np.array(distinct[:LEFT_OUT_MAX])[:, None]
            inputs = {target: np.where(items == left_out, -1, items), "offered": np.full_like(left_out, -1)}
            inputs |= {name: np.tile(rows[name], (len(left_out), 1)) for name in self.reads}
            ranked = session.run_batch(inputs)["items"]
            found, ranks = ranked == left_out, (~np.isin(ranked, items)).cumsum(1)  # As if nothing were repeated.
            gains[number] = (found / np.log2(ranks + 2)).sum(1).mean()
            hits[number] = (found & (ranks < 10)).sum(1).mean()
        return {"ndcg": gains, "top_ten": hits}

    def status(self, objective: object) -> dict[str, Any]:
        return {"items": int(np.count_nonzero(self.solution.get("scales", ())))}
