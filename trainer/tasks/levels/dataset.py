"""The levels of a stream: examples to imitate, and played levels with their players' feedback.

A level is a played one if the game had the generator open, or if its episode has an outcome. All others are examples.
A played episode's last level is the one that its outcome is about, and the two may arrive in different shards.
"""

import hashlib
import logging
from collections import deque

import numpy as np

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import RowCodec
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node.models.generators.generator import prompt_numbers
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.sampling import Array
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.tasks.levels.glossary import Glossary
from peerloom.trainer.tasks.levels.judging import Referee, settings_of
from peerloom.trainer.tasks.levels.parts import record_grids
from peerloom.trainer.tasks.levels.reward_model import RewardModel

log = logging.getLogger(__name__)

PLAYED_MAX = 20_000  # The newest are kept, so the reward model follows the players of today.
RARITY_POWER = 0.3  # At 1, every description would be drawn as often. At 0, every example would.
_JUDGED_AT_ONCE = 32


class LevelDataset:
    def __init__(self, name: str, spec: ModelSpec, catalog: Catalog, referee: Referee, glossary: Glossary) -> None:
        self._name, self._spec, self._settings = name, spec, settings_of(spec)
        self._catalog, self._referee, self.glossary = catalog, referee, glossary
        self._outcomes = RowCodec(catalog.stream(spec.stream).outcome)
        self.read = self._removed = 0  # The seqs that have been reached.
        self._unread: deque[int] = deque()
        self._offered = referee.rows(np.zeros((0, *referee.legend.shape)))  # Examples, judged or not, by their hash.
        self._hashes = np.zeros(0, np.uint64)
        self._levels: dict[bytes, tuple[Array, str]] = {}  # By episode: its row, and its prompt.
        self._feedback: dict[bytes, tuple[int, list[float]]] = {}  # By episode: the shard, and each field's value.
        self._unjudged: deque[bytes] = deque()
        self._gone: set[int] = set()
        self._is_stale = False
        self.examples = self.played = self._offered  # The playable examples; the judged levels with feedback.
        self.reward_model = RewardModel(self.played)
        self._total_odds = np.zeros(0)  # Of drawing each example or one before it.
        self.fresh: list[Array] = []  # Newly played levels. The loader moves them to its replay buffer.
        self.erased: list[int] = []  # The seqs of newly erased shards, which the loader drops from that buffer.
        self.unknown_parts: set[str] = set()  # The slots in which samples that were left out had a part of no file.
        self.cids: dict[int, bytes] = {}  # Of each shard that has been read, by its seq.

    @property
    def unplayable_examples(self) -> int:
        return int((self._offered["judged"] & ~self._offered["playable"]).sum())

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Examples at random, with a lean to the rarer descriptions, which need more practice and add variety."""
        return np.asarray(self.examples[np.searchsorted(self._total_odds, rng.random(count) * self._total_odds[-1])])

    def newer_than(self, seq: int) -> tuple[int, int]:
        """How many examples and played levels came after `seq`."""
        fed = sum(shard > seq for shard, _ in self._feedback.values())
        return int((self.examples["source"] > seq).sum()), min(fed, len(self.played))

    def holders(self) -> dict[str, set[int]]:
        """The seqs of the shards that each part holds something of."""
        played = (self.played, *self.fresh, *(row for row, _ in self._levels.values()))
        return {
            "examples": {*self._offered["source"].tolist(), *self.examples["source"].tolist()},
            "played": {seq for rows in played for seq in rows["source"].tolist()},
            "feedback": {seq for seq, _ in self._feedback.values()},
        }

    def follow(self) -> None:
        """Notice the shards that have come and gone."""
        if removed := self._catalog.removed(self._removed):
            self._removed = removed[-1][0]
            self._erase()
        listed = self._catalog.listing(self._spec.stream, self._unread[-1] if self._unread else self.read)
        self._unread.extend(seq for seq, _, _ in listed)

    def work(self) -> bool:
        """Read one shard, or judge a few levels. False when there is nothing left to do."""
        if self._unread:
            try:
                entry = self._catalog.entry(self._unread[0])
            except UnreachableError as error:
                log.info("model %r waits for a shard: %s", self._name, error)
            else:
                self.read = self._unread.popleft()
                if entry:
                    self.cids[entry.seq] = entry.cid
                    self._add(entry.seq, entry.batch)
                self._is_stale = True
                return True
        if not self._is_stale:
            return False
        if len(waiting := np.flatnonzero(~self._offered["judged"])[:_JUDGED_AT_ONCE]):
            self._offered[waiting] = self._referee.judge(self._offered[waiting], learn_phrases=True)
        elif self._unjudged:
            self._judge_played([self._unjudged.popleft() for _ in range(min(_JUDGED_AT_ONCE, len(self._unjudged)))])
        else:
            self._arrange()
            self._is_stale = False
        return True

    def _add(self, seq: int, batch: Batch) -> None:
        slots = self._referee.legend.slots
        grids = record_grids(slots, batch.columns) if slots else batch.columns[self._spec.targets[0]]
        rows, is_known = self._referee.rows(grids, source=seq), np.asarray((grids >= 0).all(axis=(1, 2)))
        for place, slot in enumerate(slots):
            if (grids[:, 0, place] < 0).any() and slot.name not in self.unknown_parts:
                self.unknown_parts.add(slot.name)
                log.warning("model %r leaves out samples whose %r is none of that slot's parts", self._name, slot.name)
        for place, trait in enumerate(self._referee.legend.traits, 1):
            rows["context"][:, place] = 2 * (batch.columns[trait.name] - trait.low) / (trait.high - trait.low) - 1
        is_example = is_known.copy()
        for segment, span in batch.spans():
            context = segment.context
            if segment.outcome or self._name in (*context.versions, *context.fallback):
                is_example[span] = False
                if segment.rows and is_known[span][-1]:
                    prompt = batch.columns[self._settings.prompt][span][-1] if self._settings.prompt else b""
                    self._levels[segment.episode] = rows[span][-1:].copy(), prompt.decode(errors="replace")
                if segment.outcome and (self._spec.learns_from_bots or not context.bot):
                    self._feedback[segment.episode] = seq, self._feedback_in(segment)
                if segment.episode in self._feedback:
                    self._unjudged.append(segment.episode)
        for newest in (self._levels, self._feedback):
            for episode in list(newest)[: max(len(newest) - PLAYED_MAX, 0)]:
                del newest[episode]
        if is_example.any():
            self._add_examples(rows[is_example])

    def _add_examples(self, rows: Array) -> None:
        """Those with the lowest hashes stay, which drops repeats and does not depend on the order of arrival."""
        digests = b"".join(hashlib.blake2b(grid.tobytes(), digest_size=8).digest() for grid in rows["grid"])
        hashes = np.concatenate([self._hashes, np.frombuffer(digests, "<u8")])
        kept = np.unique(hashes, return_index=True)[1][: self._settings.examples_max]
        self._hashes, self._offered = hashes[kept], np.concatenate([self._offered, rows])[kept]

    def _feedback_in(self, segment: Segment) -> list[float]:
        given = self._outcomes.unpack_some(segment.outcome)
        return [float(given.get(name, np.nan)) for name in self._settings.feedback]

    def _judge_played(self, episodes: list[bytes]) -> None:
        legend = self._referee.legend
        reader = PromptReader(legend, Lexicon(self.glossary.neighbours(legend)))
        for row, prompt in (self._levels[episode] for episode in episodes if episode in self._levels):
            try:
                row["prompt"] = prompt_numbers(legend, reader.read(prompt).phrases)
            except UsageError:  # The generator would have refused this prompt, so it did not make the level.
                continue
            self._referee.judge(row)

    def _arrange(self) -> None:
        self.examples = self._offered[self._offered["playable"]]
        _, kinds, counts = np.unique(self.examples["description"], axis=0, return_inverse=True, return_counts=True)
        self._total_odds = np.cumsum(counts[kinds] ** -RARITY_POWER)
        pairs = [(self._levels[each][0], fed) for each, (_, fed) in self._feedback.items() if each in self._levels]
        pairs = [(row, fed) for row, fed in pairs if row["judged"][0]]
        played = np.concatenate([self._offered[:0], *(row for row, _ in pairs)])
        is_new = np.isnan(played["feedback"])
        if pairs:
            played["feedback"] = _combined(np.array([fed for _, fed in pairs]), list(self._settings.feedback.values()))
            for place in np.flatnonzero(is_new):
                pairs[place][0]["feedback"] = played["feedback"][place]
            self.fresh.append(played[is_new])
        self.played, self.reward_model = played, RewardModel(played)

    def _erase(self) -> None:
        held = {seq for seq, _, _ in self._catalog.listing(self._spec.stream)}
        kept = np.isin(self._offered["source"], list(held))
        gone = self.cids.keys() - held - self._gone  # The replay buffer may have levels that are no longer here.
        self._gone |= gone
        self._offered, self._hashes = self._offered[kept], self._hashes[kept]
        self._levels = {each: level for each, level in self._levels.items() if level[0]["source"][0] in held}
        self._feedback = {each: fed for each, fed in self._feedback.items() if fed[0] in held}
        self.fresh = [rows[np.isin(rows["source"], list(held))] for rows in self.fresh]
        self.erased += sorted(gone)
        self._arrange()


def _combined(values: Array, weights: list[float]) -> Array:
    """Each level's feedback as one number. Each field is standardized, and a missing one counts as its mean."""
    given = np.ma.masked_invalid(values)
    standardized = ((given - given.mean(axis=0)) / given.std(axis=0)).filled(0).clip(-3, 3)
    return np.asarray(standardized @ np.array(weights) / (np.linalg.norm(weights) or 1))
