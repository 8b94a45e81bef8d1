"""Episodes by name. A request is packed whole before any of it is written, so a refused one changes nothing."""

import functools
from collections import OrderedDict
from collections.abc import Sized
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from peerloom.datavault.schema import FieldError
from peerloom.netflow.base.errors import UsageError
from peerloom.node.game import Capture, Episode
from peerloom.node.game.episode_writer import OPEN_EPISODES_MAX
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.http.api.arrays import field_shapes, shaped_columns, shaped_sample
from peerloom.node.http.api.body_limits import TooLargeError
from peerloom.node.http.api.messages import Record, Recorded
from peerloom.node.http.api.retries import RetryLog

PACKED_BYTES_MAX = 2**26  # Defaults and padded text make samples larger than the body that held them.
_IGNORED_MAX = 100
_ANSWERS_MAX = 32  # For each episode. A client sends again only what has had no answer yet.


@dataclass(slots=True)
class _Named:
    episode: Episode
    player: str | None
    sequence: int | None = None
    answers: dict[bytes, bool] = field(default_factory=dict)  # Whether its latest requests were kept, by digest.


@dataclass(frozen=True)
class Packed:
    rows: bytes
    outcome: dict[str, object]
    final: dict[str, object]
    ignored: list[str]
    digest: bytes  # Of a request that has a sequence number. Content counts, since a new run may reuse the names.


def pack(request: Record, layout: StreamLayout) -> Packed:
    """Check a request's values and pack them into rows. This is the slow part, and any thread may do it."""
    if request.samples and request.columns:
        raise UsageError("give `samples` or `columns`, not both")
    if request.final and (request.end == "abandoned" or (request.episode and not request.end)):
        raise UsageError("`final` needs an `end` of terminated or truncated")
    codec, outcome_codec = layout.codec, layout.outcome_codec
    shapes = field_shapes(layout.stream.fields)
    columns = shaped_columns(request.columns, shapes)
    lengths = [len(column) for name, column in columns.items() if name in codec.fields and isinstance(column, Sized)]
    if max([len(request.samples), *lengths]) * codec.size > PACKED_BYTES_MAX:
        raise TooLargeError(f"a request may hold {PACKED_BYTES_MAX // codec.size:,} samples of this stream")
    rows = [codec.pack_many(columns)] if columns else []
    given = {*request.columns, *request.final}
    for number, sample in enumerate(request.samples):
        given.update(sample)
        try:
            rows.append(codec.pack(shaped_sample(sample, shapes)))
        except FieldError as error:
            raise FieldError(error.field, error.problem, number) from None
    outcome = shaped_sample(request.outcome, field_shapes(layout.stream.outcome))
    final = shaped_sample(request.final, shapes)
    ignored = (given - codec.fields.keys()) | (outcome.keys() - outcome_codec.fields.keys())
    packed_outcome, packed_final = outcome_codec.pack_some(outcome), codec.pack_some(final)
    joined, digest = b"".join(rows), b""
    if request.episode and request.sequence is not None:
        rest = request.stream, request.episode, request.sequence, request.player, request.end
        digest = xxh3_128_digest(joined, xxh3_64_intdigest(repr((*rest, packed_outcome, packed_final)).encode()))
    return Packed(
        joined,
        {name: outcome[name] for name in packed_outcome},
        {name: final[name] for name in packed_final},
        sorted(ignored)[:_IGNORED_MAX],
        digest,
    )


def _play(episode: Episode, request: Record, packed: Packed) -> bool:
    if request.bot is not None and request.bot != episode.bot:
        episode.bot = request.bot
    kept = episode.record_packed(packed.rows)
    episode.outcome(**packed.outcome)
    if request.end == "abandoned":
        episode.abandon()
    elif request.end or not request.episode:
        episode.end(truncated=request.end == "truncated", final=packed.final)
    return kept


class NamedEpisodes:
    """Ended episodes are remembered too, so that a retry of the last request is recognized.

    A retry has the same name, sequence number and content. Anything else under an ended episode's name starts another.
    """

    def __init__(self, capture: Capture, retries: RetryLog) -> None:
        self._capture, self._retries = capture, retries
        self._named: OrderedDict[tuple[str, str], _Named] = OrderedDict()

    def layout(self, request: Record) -> StreamLayout:
        """An open episode keeps the schema that it started with."""
        named = self._named.get((request.stream, request.episode or ""))
        return named.episode.layout if named and not named.episode.ended else self._capture.layout(request.stream)

    def write(self, request: Record, layout: StreamLayout, packed: Packed) -> Recorded:
        count = len(packed.rows) // layout.codec.size
        key = (request.stream, request.episode or "")
        named = self._named.get(key)
        last, sequence = named.sequence if named else None, request.sequence
        if named is None and packed.digest in self._retries.earlier:
            return Recorded(count, self._retries.earlier[packed.digest], packed.ignored, repeated=True)
        if named is not None and packed.digest in named.answers:
            return Recorded(count, named.answers[packed.digest], packed.ignored, repeated=True)
        if named and not named.episode.ended and last is not None and sequence is not None and sequence <= last:
            raise UsageError(
                f"the open episode {request.episode!r} is at sequence {last}, and this is no retry of a recent "
                "request: give it a higher sequence, or give a new episode a new name"
            )
        if layout is not self.layout(request):
            raise UsageError("the schema changed while the request was read; send it again")
        if named is None or named.episode.ended:
            named = _Named(self._capture.episode(request.stream, request.player), request.player)
        elif request.player not in (None, named.player):
            raise UsageError(f"the episode {request.episode!r} is open for another player")
        named.sequence = sequence
        play = functools.partial(_play, named.episode, request, packed)
        kept = self._retries.write(packed.digest, self._capture.position, play) if packed.digest else play()
        if packed.digest:
            named.answers[packed.digest] = kept
            if len(named.answers) > _ANSWERS_MAX:
                del named.answers[next(iter(named.answers))]
        if request.episode:
            self._remember(key, named)
        return Recorded(count, kept, packed.ignored)

    def _remember(self, key: tuple[str, str], named: _Named) -> None:
        self._named[key] = named
        self._named.move_to_end(key)
        if len(self._named) > OPEN_EPISODES_MAX:
            self._named.popitem(last=False)[1].episode.abandon()
