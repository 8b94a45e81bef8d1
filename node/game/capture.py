"""Recording, as the Python API and the HTTP API share it. It starts no thread and touches no network."""

import contextlib
import random
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peerloom.datavault.schema import Schema
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import UsageError
from peerloom.node.game.episode import Episode
from peerloom.node.game.episode_writer import EpisodeState, EpisodeWriter
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.spool.options import DeviceOptions
from peerloom.node.spool.players import player_id
from peerloom.node.spool.privacy import ErasureRequest, PrivacyRequests
from peerloom.node.spool.records import Position, spool_folder
from peerloom.node.spool.writer import SpoolWriter

if TYPE_CHECKING:
    from peerloom.netflow.base.seams import Seams
    from peerloom.node.models.loader import ModelLoader

_BUILD_LENGTH_MAX = 128


class Capture:
    """Records episodes into a home's spool, from which that home's Device sends them. One at a time may be open."""

    def __init__(
        self,
        home: Path,
        schema: Schema,
        *,
        consent: bool | None = False,
        build: str = "",
        loader: "ModelLoader | None" = None,
        options: DeviceOptions = DeviceOptions(),  # noqa: B008
        seams: "Seams | None" = None,
        blocked: str = "",
    ) -> None:
        """`consent=None` keeps what the player last chose.

        `blocked` is a reason why this process may not write the home. Until `unblock`, samples are dropped under it.
        """
        if not isinstance(build, str) or len(build) > _BUILD_LENGTH_MAX:
            raise UsageError(f"build must be text of at most {_BUILD_LENGTH_MAX} characters")
        self.schema = schema  # Episodes that start after it is replaced follow the new one.
        self.on_backlog: Callable[[], object] = lambda: None  # Enough has been recorded to be worth sealing now.
        self.on_turn: Callable[[], None] = lambda: None  # A new segment is in use, so `maintain` should run soon.
        disk, self._rng, now = (
            (seams.disk, seams.rng, seams.now) if seams else (Disk(), random.SystemRandom(), time.time)
        )
        self._options = options
        self._layouts: dict[str, StreamLayout] = {}
        self._backlog_bytes = 0
        self._privacy = PrivacyRequests(home, disk)
        self._storing = threading.RLock()
        row_bytes = max((stream.row_bytes for stream in schema.streams.values()), default=0)
        self._spool = SpoolWriter(spool_folder(home), disk, self._rng, now, options.spool_bytes, row_bytes)
        self._spool.on_turn, self._spool.blocked = self._turned, blocked
        self._writer = EpisodeWriter(self._spool, self._rng, build, loader)
        self._follows_file = consent is None
        self._consent = self._consent_stored = consent is None and self._privacy.consent
        self._writer.allow(self._consent)
        if consent is not None:
            self.consent = consent
        if not blocked:
            self._writer.open()

    @property
    def blocked(self) -> str:
        return self._spool.blocked

    def unblock(self) -> None:
        """Start to record, now that this process has the game lock."""
        with self._storing:
            if not self._consent:
                self._privacy.set_consent(False)  # First, so that a failure leaves it blocked, and nothing is sent.
            self._writer.open()
            self._store_consent()

    def notice_withdrawal(self) -> None:
        """Stop recording if the consent file is gone. A client deletes it to withdraw while the daemon is down."""
        with self._storing:
            if self._follows_file and self._consent and self._consent_stored and not self._privacy.consent:
                self._consent = self._consent_stored = False
                self._writer.allow(False)

    @property
    def consent(self) -> bool:
        return self._consent

    @consent.setter
    def consent(self, given: bool) -> None:
        if given not in (True, False):  # The text "false", from a settings file, must not count as a yes.
            raise UsageError(f"consent must be True or False, not {given!r}")
        with self._storing:
            self._consent = bool(given)
            self._writer.allow(self._consent)
            self._store_consent()

    @property
    def position(self) -> Position:
        """The end of the spool. It moves with every record."""
        return self._spool.position

    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode:
        return Episode(self._writer, EpisodeState(self.layout(stream), player_id(player), bool(bot)))

    def layout(self, stream: str) -> StreamLayout:
        layout = self._layouts.get(stream)
        if layout is None or layout.schema_version != self.schema.version:
            layout = StreamLayout(self.schema.stream(stream), self.schema.version)
            if layout.codec.size * 8 > self._options.spool_bytes:
                raise UsageError(f"spool_bytes must be at least {layout.codec.size * 8:,} for the stream {stream!r}")
            self._layouts[stream] = layout
        return layout

    def ask_erasure(self, player: str | None = None) -> str:
        """Leave the Device a lasting request to erase what `player`, or else everyone here, has recorded so far."""
        who = None if player is None else player_id(player)
        return self._privacy.ask_erasure(ErasureRequest(who, self._writer.forget(who)), self._rng)

    def catch_up(self) -> bool:
        """Write the episode endings that found the spool full. False if some still find no room."""
        return self._writer.catch_up()

    async def flush(self, send: Callable[[], Awaitable[bool]]) -> bool:
        """True once all that was recorded is acknowledged. `send` does that for what is in the spool.

        Endings that found no room in the spool need a first round, which makes the room.
        """
        all_spooled = self.catch_up() or (await send() and self.catch_up())
        return all_spooled and await send()

    def maintain(self) -> None:
        """For a background thread: prepare the next spool segment, and retry the writes that a full disk refused."""
        self.notice_withdrawal()
        if self._consent:
            self._spool.prepare()
            if not (self._follows_file and self._consent_stored):
                self._store_consent()
        self._writer.catch_up()

    def status(self) -> dict[str, Any]:
        return {
            "consent": self._consent,
            "schema_version": self.schema.version,
            "samples": self._writer.samples,
            "open_episodes": self._writer.open_episodes,
            "dropped": dict(self._writer.dropped),
        }

    def close(self) -> None:
        """Episodes still open end as abandoned."""
        self._writer.close()

    def _store_consent(self) -> None:
        with self._storing:
            if self.blocked:
                return
            self._consent_stored = False
            if self._consent:
                with contextlib.suppress(OSError):  # Nothing is sent until a later try succeeds.
                    self._privacy.set_consent(True)
                    self._consent_stored = True
            else:
                self._privacy.set_consent(False)

    def _turned(self, filled_bytes: int) -> None:
        self._backlog_bytes += filled_bytes
        if self._backlog_bytes >= self._options.gather_bytes:
            self._backlog_bytes = 0
            self.on_backlog()
        self.on_turn()
