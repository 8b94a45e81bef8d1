"""The generator as a game sees it. A level comes wholly from one version, whatever is released meanwhile."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models import BadModelError, Model, NoModelError, Session
from peerloom.node.models.generators.attachment import Attachment
from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.outfitting import Outfitter, nearest_to_kept
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX, PromptReader
from peerloom.node.models.generators.results import Character, Level
from peerloom.node.models.generators.sampling import Array, unmask
from peerloom.node.models.generators.search import effort_for, search
from peerloom.node.models.generators.slots import grid_of_record, possible_values, record_of
from peerloom.node.models.generators.verdict import read_verdict

log = logging.getLogger(__name__)

INPUTS = ("grid", "prompt", "context")
OUTPUTS = ("cells", "upcoming", "legend")
SEEDS = 2**53  # What a JSON number holds exactly.
TRIES = 100


class NoLevelError(PeerloomError):
    """No level passed the game's check."""


def prompt_numbers(legend: Legend, phrases: Sequence[str]) -> Array:
    """The network's form of a prompt. The order of its phrases makes no difference."""
    numbers = sorted((legend.phrases.index(each) + 1 for each in phrases if each in legend.phrases), reverse=True)
    return np.array([*numbers, *[0] * PROMPT_PHRASES_MAX][:PROMPT_PHRASES_MAX], np.int64)


class Sampler:
    """One version of a generator, loaded."""

    def __init__(self, session: Session, version: str) -> None:
        signature = session.signature
        if tuple(port.name for port in (*signature.inputs, *signature.outputs)) != (*INPUTS, *OUTPUTS):
            raise UsageError('this model is no generator; that takes task = "levels" or "characters" in its table')
        self.version, self._session = version, session
        blank = {port.name: np.zeros((1, *port.shape), port.dtype) for port in signature.inputs}
        self.legend = Legend.parse(session.run_feed(blank)["legend"].tobytes())
        attachment = Attachment() if session.attachment is None else Attachment.parse(session.attachment.tobytes())
        self.reader, self._sprites = PromptReader(self.legend, attachment.lexicon), attachment.sprites

    def grids(
        self, starts: Array, prompts: Array, contexts: Array, rng: np.random.Generator, avoided: Array | None = None
    ) -> Array:
        """`avoided` marks, by row and phrase number, what must not be true. A version with no critic ignores it."""
        network, pieces = partial(self._run, contexts), self.legend.piece_numbers
        if not self.legend.has_critic:
            return unmask(lambda rows, grids: network(rows, grids, prompts[rows]), starts, pieces, rng)
        avoided = np.zeros((len(starts), PHRASES_MAX + 1), bool) if avoided is None else avoided
        return search(network, starts, prompts, avoided, pieces, rng, effort_for(starts[0].size))

    def level(self, prompt: str, seed: int | None, keep: Any, context: dict[str, Any]) -> Any:
        """A `Level`, or from a generator of characters a `Character`."""
        seed = secrets.randbelow(2**32) if seed is None else seed
        if not (isinstance(seed, Integral) and 0 <= seed < SEEDS):
            raise UsageError(f"a seed is a whole number from 0 to {SEEDS - 1}, not {seed!r:.80}")
        legend, reading, rng = self.legend, self.reader.read(prompt), np.random.default_rng(seed)
        asked, contexts = prompt_numbers(legend, reading.phrases), legend.context(context)[None]
        avoided = np.zeros(PHRASES_MAX + 1, bool)
        avoided[[legend.phrases.index(phrase) + 1 for phrase in reading.avoided]] = True
        problems = reading.problems
        account: dict[str, Any] = {"understood": reading.understood, "unknown_words": reading.unknown_words}
        account |= {"prompt": prompt, "seed": int(seed), "version": self.version, "legend": legend}
        if slots := legend.slots:
            kept = grid_of_record(slots, {} if keep is None else keep)[0]
            possible = possible_values(slots, nearest_to_kept(reading.slots, keep or {}))
            outfitter = Outfitter(partial(self._run, contexts), asked, avoided, possible, rng)
            cells, fits = outfitter.outfit(kept, np.array([slot.name in reading.slots for slot in slots]))
            if not fits:
                problems += (f"This game seems to allow no character with all of: {'; '.join(reading.understood)}.",)
            return Character(record_of(slots, cells), self._sprites, problems=problems, **account)
        if reading.avoided and not legend.has_critic:
            problems += ("This version was trained before a prompt could rule things out, so it may not.",)
        start = legend.start(keep.grid if isinstance(keep, Level) else keep)
        grid = self.grids(start[None], asked[None], contexts, rng, avoided[None])[0]
        return Level(grid, tuple(legend.rows(grid)), problems=problems, **account)

    def _run(self, contexts: Array, rows: Array, grids: Array, prompts: Array) -> tuple[Array, Array]:
        outputs = self._session.run_feed({"grid": grids, "prompt": prompts, "context": contexts[rows]})
        if not (np.isfinite(outputs["cells"]).all() and np.isfinite(outputs["upcoming"]).all()):
            raise BadModelError("the generator's scores hold NaN or infinity")
        return outputs["cells"], outputs["upcoming"]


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
        check: Callable[[Any], object] | None = None,
        tries: int = TRIES,
        **context: float,
    ) -> Any:
        """A `Level` or a `Character` for `prompt`. The same arguments and version give the same one.

        `keep` is a level, its rows as text with "?" for each cell to fill, or its tile numbers with -1 for those. With
        nothing to fill, pieces may be added on bare ground. `context` gives the model's inputs, such as `skill=0.8`.
        For a character, `keep` is one or its record, which the prompt changes. With no `seed`, one is drawn.

        With `check`, up to `tries` levels are made, and the first that it passes is returned, with its own seed. It
        gets the level, and answers with a truth value or as a judge does. If none passes, this raises NoLevelError.
        """
        if not (isinstance(tries, Integral) and tries >= 1):
            raise UsageError(f"tries is a whole number from 1, not {tries!r:.80}")
        if not (check is None or callable(check)):
            raise UsageError(f"check is a function that takes a level, not {check!r:.80}")
        sampler = self.sampler()
        level = sampler.level(prompt, seed, keep, context)
        if level.problems:
            log.warning("generator %r: %s", self.name, " ".join(level.problems))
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
