"""The `segments` task. It clusters episodes by their summaries: the means, spreads and shares of the inputs."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Session, Version
from peerloom.trainer.data.episodes import Episodes
from peerloom.trainer.data.examples import Array
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import TrainingContext, Weights
from peerloom.trainer.tasks.segments import clustering
from peerloom.trainer.tasks.segments.graph import DEVIATIONS_MAX, answer_each, segment_version, summary_session
from peerloom.trainer.tasks.solved import Solution, SolvedTask, Solver

if TYPE_CHECKING:
    from peerloom.trainer.tasks.objective import Solved

EPISODES_MIN, EPISODES_MAX = 2 * clustering.SEGMENT_EPISODES_MIN, 5000


class Segments(SolvedTask):
    def open(self, context: TrainingContext, weights: Weights["Solved"]) -> Loader:
        self._released = context.released
        return super().open(context, weights)

    def summaries(self, episodes: Episodes) -> Array:
        return answer_each(self._summarizer, "summary", episodes)

    def solve(self, episodes: Episodes) -> Solver:
        if len(episodes := episodes.first(EPISODES_MAX)) < EPISODES_MIN:
            return None
        points, mean, scale, weights = self._points(episodes)
        yield
        live, next_id = self._live_segments(episodes)
        labels, silhouette = yield from clustering.cluster(points, live)
        ids, centres = clustering.lasting_ids(labels, live, next_id), clustering.centres_of(points, labels)
        # The variance towards the other segments turns distances into chances.
        span = np.linalg.qr((centres[1:] - centres[0]).T)[0]
        variance = max(float(np.square((points - centres[labels]) @ span).sum()) / (len(points) * len(centres)), 1e-6)
        arrays = {"mean": mean, "scale": scale, "shares": np.bincount(labels) / len(labels)}
        arrays |= {"directions": (centres * weights).T / variance, "offsets": -np.square(centres).sum(1) / variance / 2}
        # After the ids comes the next unused one, so that a version tells its successors which ids are spent.
        spent = np.append(ids, max(next_id, ids.max() + 1))
        return Solution({name: each.astype(np.float32) for name, each in arrays.items()} | {"ids": spent}, -silhouette)

    def version_of(self, solution: Mapping[str, Array]) -> Version:
        return segment_version(self.examples.inputs, solution)

    def measure(self, version: Version, session: Session, episodes: Episodes) -> dict[str, Array]:
        """A version that reads other fields has another idea of style, and is not compared."""
        if len(episodes) < EPISODES_MIN or [port.name for port in version.signature.inputs] != list(self.spec.inputs):
            return {}
        labels = answer_each(session, "segment", episodes)
        return {"silhouette": clustering.silhouettes(self._points(episodes)[0], labels)}

    def status(self, objective: object) -> dict[str, Any]:
        shares = zip(self.solution.get("ids", ()), self.solution.get("shares", ()), strict=False)
        return {"segments": {str(id): round(float(share), 3) for id, share in sorted(shares)}}

    @functools.cached_property
    def _summarizer(self) -> Session:
        return summary_session(self.examples.inputs)

    def _points(self, episodes: Episodes) -> tuple[Array, Array, Array, Array]:
        """The summaries as they are clustered; and each value's mean, scale and weight."""
        summaries = np.nan_to_num(self.summaries(episodes)).astype(np.float64)
        central = summaries.clip(*np.quantile(summaries, [0.01, 0.99], axis=0))
        mean, scale = central.mean(0), central.std(0)
        scale = np.where(scale > 1e-6 * np.abs(mean) + 1e-12, scale, 1e30)  # What hardly varies counts for nothing.

        def standardized(values: Array) -> Array:
            return np.nan_to_num((values - mean) / scale).clip(-DEVIATIONS_MAX, DEVIATIONS_MAX)  # type: ignore[no-any-return]

        weights = np.ones(len(mean))
        if len(long := [rows for rows in episodes.first(2000) if len(rows) > 1]) >= max(
            EPISODES_MIN, min(len(episodes), 2000) / 2
        ):
            halves = zip(*(np.array_split(rows, 2) for rows in long), strict=True)
            weights = clustering.consistency(
                *(standardized(answer_each(self._summarizer, "summary", each)) for each in halves)
            )
        return (standardized(summaries) * weights).astype(np.float32), mean, scale, weights

    def _live_segments(self, episodes: Episodes) -> tuple[Array | None, int]:
        """The episodes' segments by the stable version, if it can tell; and the lowest id that has never been given."""
        stable = self._released(self.name) or (self.version_of(self.solution) if self.solution else None)
        issued = self.solution.get("ids"), stable and stable.tensors.get("/ids")
        next_id = max((int(ids[-1]) for ids in issued if isinstance(ids, np.ndarray)), default=0)
        with contextlib.suppress(PeerloomError, KeyError, ValueError):  # It reads a field that is no input any more.
            if stable:
                return answer_each(Session(stable), "segment", episodes), next_id
        return None, next_id
