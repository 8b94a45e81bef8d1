"""The generator as a game sees it. A level comes wholly from one version, whatever is released meanwhile."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models import BadModelError, Model, NoModelError, Session
from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX, PromptReader
from peerloom.node.models.generators.sampling import Array, unmask
from peerloom.node.models.generators.search import effort_for, search
from peerloom.node.models.generators.verdict import read_verdict

log = logging.getLogger(__name__)

INPUTS = ("grid", "prompt", "context")
OUTPUTS = ("cells", "upcoming", "legend")
SEEDS = 2**53  # What a JSON number holds exactly.
TRIES = 100


class NoLevelError(PeerloomError):
    """No level passed the game's check."""


@dataclass(frozen=True, eq=False)
class Level:
    grid: Array = field(repr=False)  # Tile numbers, as the stream takes them.
    rows: tuple[str, ...]
    prompt: str
    understood: tuple[str, ...]  # The phrases that were found in the prompt.
    unknown_words: tuple[str, ...]  # The words that had no effect.
    seed: int
    version: str
    legend: Legend = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(self.rows)

    def __iter__(self) -> Iterator[str]:
        """With the next two, this lets a judge take a level for its rows."""
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.rows[row]

    def document(self) -> dict[str, Any]:
        names = ("rows", "prompt", "understood", "unknown_words", "seed", "version")
        return {"grid": self.grid.tolist(), **{name: getattr(self, name) for name in names}}


def prompt_numbers(legend: Legend, phrases: Sequence[str]) -> Array:
    """The network's form of a prompt. The order of its phrases makes no difference."""
    numbers = sorted((legend.phrases.index(each) + 1 for each in phrases if each in legend.phrases), reverse=True)
    return np.array([*numbers, *[0] * PROMPT_PHRASES_MAX][:PROMPT_PHRASES_MAX], np.int64)


class Sampler:
    """One version of a generator, loaded."""

    def __init__(self, session: Session, version: str) -> None:
        signature = session.signature
        if tuple(port.name for port in (*signature.inputs, *signature.outputs)) != (*INPUTS, *OUTPUTS):
            raise UsageError('this model does not generate levels; that takes task = "levels" in the project file')
        self.version, self._session = version, session
        blank = {port.name: np.zeros((1, *port.shape), port.dtype) for port in signature.inputs}
        self.legend = Legend.parse(session.run_feed(blank)["legend"].tobytes())
        self.reader = PromptReader(self.legend.phrases, self.legend.synonyms)

    def grids(
        self, starts: Array, prompts: Array, contexts: Array, rng: np.random.Generator, avoided: Array | None = None
    ) -> Array:
        """`avoided` marks, by row and phrase number, what must not be true. A version with no critic ignores it."""

        def network(rows: Array, grids: Array, asked: Array) -> tuple[Array, Array]:
            outputs = self._session.run_feed({"grid": grids, "prompt": asked, "context": contexts[rows]})
            if not (np.isfinite(outputs["cells"]).all() and np.isfinite(outputs["upcoming"]).all()):
                raise BadModelError("the generator's scores hold NaN or infinity")
            return outputs["cells"], outputs["upcoming"]

        pieces = self.legend.piece_numbers
        if not self.legend.has_critic:
            return unmask(lambda rows, grids: network(rows, grids, prompts[rows]), starts, pieces, rng)
        avoided = np.zeros((len(starts), PHRASES_MAX + 1), bool) if avoided is None else avoided
        return search(network, starts, prompts, avoided, pieces, rng, effort_for(starts[0].size))

    def level(self, prompt: str, seed: int | None, keep: Any, context: dict[str, Any]) -> Level:
        seed = secrets.randbelow(2**32) if seed is None else seed
        if not (isinstance(seed, Integral) and 0 <= seed < SEEDS):
            raise UsageError(f"a seed is a whole number from 0 to {SEEDS - 1}, not {seed!r:.80}")
        legend, reading = self.legend, self.reader.read(prompt)
        start = legend.start(keep.grid if isinstance(keep, Level) else keep)
        inputs = start[None], prompt_numbers(legend, reading.phrases)[None], legend.context(context)[None]
        grid = self.grids(*inputs, np.random.default_rng(seed))[0]
        return Level(grid, tuple(legend.rows(grid)), prompt, *reading, int(seed), self.version, legend)


class Generator:
    """Any thread may call it."""

    def __init__(self, model: Model) -> None:
        self.name, self.wait, self._model = model.name, model.wait, model
        self._sampler: Sampler | None = None

    @property
    def version(self) -> str | None:
        """The hash of the version in use, or None until one has arrived."""
        return self._model.version

    @property
    def phrases(self) -> tuple[str, ...]:
        """What a prompt can ask for."""
        return self.sampler().legend.known_phrases

    def generate(
        self,
        prompt: str = "",
        *,
        seed: int | None = None,
        keep: Any = None,
        check: Callable[[Level], object] | None = None,
        tries: int = TRIES,
        **context: float,
    ) -> Level:
        """A level for `prompt`. The same arguments and version give the same level; with no seed, one is drawn.

        `keep` is a level, its rows as text with "?" for each cell to fill, or its tile numbers with -1 for those. With
        nothing to fill, pieces may be added on bare ground. `context` gives the model's inputs, such as `skill=0.8`.

        With `check`, up to `tries` levels are made, and the first that it passes is returned, with its own seed. It
        gets the level, and answers with a truth value or as a judge does. If none passes, this raises NoLevelError.
        """
        if not (isinstance(tries, Integral) and tries >= 1):
            raise UsageError(f"tries is a whole number from 1, not {tries!r:.80}")
        if not (check is None or callable(check)):
            raise UsageError(f"check is a function that takes a level, not {check!r:.80}")
        sampler = self.sampler()
        level = sampler.level(prompt, seed, keep, context)
        if level.unknown_words:
            log.warning("generator %r did not understand: %s", self.name, ", ".join(map(repr, level.unknown_words)))
        seeds = np.random.default_rng([level.seed, 1])  # Counting up would give neighbouring seeds the same level.
        for tries_left in reversed(range(tries)):
            answer = True if check is None else check(level)
            verdict = read_verdict(answer if isinstance(answer, tuple | list) else (answer, ()))
            if verdict.playable:
                return level
            if tries_left:
                level = sampler.level(prompt, int(seeds.integers(2**32)), keep, context)
        why = f"; of the last it said: {verdict.reason}" if verdict.reason else ""
        raise NoLevelError(f"the check passed none of {tries} levels for the prompt {prompt!r:.80}{why}")

    def sampler(self) -> Sampler:
        loaded, sampler = self._model.loaded, self._sampler
        if loaded is None:
            raise NoModelError(
                f"generator {self.name!r} cannot answer: {self._model.status()['reason']}; wait() for one"
            )
        if sampler is None or sampler.version != loaded.hash:
            sampler = self._sampler = Sampler(loaded.session, loaded.hash)
        return sampler
