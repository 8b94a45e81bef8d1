"""The generator as a game sees it. A level comes wholly from one version, whatever is released meanwhile."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, Model, NoModelError, Session
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX, PromptReader
from peerloom.node.models.generators.sampling import Array, unmask

log = logging.getLogger(__name__)

INPUTS = ("grid", "prompt", "context")
OUTPUTS = ("cells", "upcoming", "legend")
SEEDS = 2**53  # What a JSON number holds exactly.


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

    def grids(self, starts: Array, prompts: Array, contexts: Array, rng: np.random.Generator) -> Array:
        def predict(rows: Array, grids: Array) -> tuple[Array, Array]:
            outputs = self._session.run_feed({"grid": grids, "prompt": prompts[rows], "context": contexts[rows]})
            if not (np.isfinite(outputs["cells"]).all() and np.isfinite(outputs["upcoming"]).all()):
                raise BadModelError("the generator's scores hold NaN or infinity")
            return outputs["cells"], outputs["upcoming"]

        return unmask(predict, starts, self.legend.piece_numbers, rng)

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

    def generate(self, prompt: str = "", *, seed: int | None = None, keep: Any = None, **context: float) -> Level:
        """A level for `prompt`. The same arguments and version give the same level; with no seed, one is drawn.

        `keep` is a level, its rows as text with "?" for each cell to fill, or its tile numbers with -1 for those. With
        nothing to fill, pieces may be added on bare ground. `context` gives the model's inputs, such as `skill=0.8`.
        """
        level = self.sampler().level(prompt, seed, keep, context)
        if level.unknown_words:
            log.warning("generator %r did not understand: %s", self.name, ", ".join(map(repr, level.unknown_words)))
        return level

    def sampler(self) -> Sampler:
        loaded, sampler = self._model.loaded, self._sampler
        if loaded is None:
            raise NoModelError(
                f"generator {self.name!r} cannot answer: {self._model.status()['reason']}; wait() for one"
            )
        if sampler is None or sampler.version != loaded.hash:
            sampler = self._sampler = Sampler(loaded.session, loaded.hash)
        return sampler
