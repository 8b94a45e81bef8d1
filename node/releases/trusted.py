"""The newest releases and heartbeat that a node has verified. `admit` is the only way in, on edges and devices."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple

from peerloom.netflow.base.errors import MalformedError, PeerloomError, UntrustedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import Message, check_format, decode, encode
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.releases.format import RELEASE_FORMAT, Heartbeat, Release, S, Time, opened
from peerloom.node.releases.model_spec import MODELS_MAX
from peerloom.node.releases.protocol import Held, ReleaseUpdate

log = logging.getLogger(__name__)

_AGE_MAX_S = 2.0**36


class RetiredKeyError(UntrustedError):
    """The signature is good, but its key has been replaced."""


class SignedStatement(NamedTuple, Generic[S]):
    statement: S
    envelope: bytes


class Admitted(NamedTuple):
    release: Release | None  # If it was new.
    heartbeat: bool  # Whether it was new.
    older: bool  # Whether either was older than what is held.


class _Saved(Message):
    releases: tuple[bytes, ...]
    heartbeat: bytes | None
    age_s: Time
    saved_at: float
    format: int = RELEASE_FORMAT


class TrustedReleases:
    """Times named `now` are on a steady clock. The wall clock only measures how long the node was stopped."""

    def __init__(self, path: Path, trust_store: TrustStore, seams: Seams) -> None:
        self._path = path
        self._trust_store = trust_store
        self._seams = seams
        self.releases: dict[str, SignedStatement[Release]] = {}
        self.heartbeat: SignedStatement[Heartbeat] | None = None
        self.confirmed = False  # Whether the heartbeat's age comes from a peer, and not from the wall clock.
        self._age_s = 0.0
        self._aged_at: float | None = None
        try:
            self._load()
        except FileNotFoundError:
            pass
        except (OSError, PeerloomError) as error:
            log.warning("%s is damaged, so the releases will be fetched again: %s", path, error)

    def admit(self, update: ReleaseUpdate, now: float) -> Admitted:
        """Take what is newer. Raises MalformedError or UntrustedError, and then nothing has changed."""
        release = self._verified(update.release, Release, *self.releases.values())
        beat = self._verified(update.heartbeat, Heartbeat, self.heartbeat)
        release_lead = _lead(release, self.releases.get(release.statement.model) if release else None)
        beat_lead = _lead(beat, self.heartbeat)
        if release and release_lead > 0:
            others = {name: each for name, each in self.releases.items() if name != release.statement.model}
            if len(others) >= MODELS_MAX:  # A stolen key may have filled the table with models of its own.
                others = {name: each for name, each in others.items() if self.is_current(each.statement)}
            if len(others) >= MODELS_MAX:
                raise MalformedError(f"a network has at most {MODELS_MAX} models")
            self.releases = {**others, release.statement.model: release}
        if beat and (beat_lead > 0 or (beat_lead == 0 and not self.confirmed)):
            self.heartbeat, self._age_s, self._aged_at, self.confirmed = beat, update.age_s, now, True
        fresh = release.statement if release and release_lead > 0 else None
        return Admitted(fresh, beat_lead > 0, min(release_lead, beat_lead) < 0)

    def is_current(self, statement: Release | Heartbeat) -> bool:
        return statement.epoch == self._trust_store.current.release_epoch

    def held(self) -> Held:
        orders = {name: each.statement.order for name, each in self.releases.items()}
        return Held(orders, self.heartbeat.statement.order if self.heartbeat else (0, 0))

    def asking(self) -> Held:
        """What to report as held when asking a peer. After a start it omits the heartbeat, to learn its true age."""
        held = self.held()
        epoch, number = held.heartbeat
        return held if self.confirmed else Held(held.releases, (epoch, max(0, number - 1)))

    def updates_since(
        self, held: Held, now: float, payloads: Callable[[Release], tuple[bytes, ...]]
    ) -> list[ReleaseUpdate]:
        """The updates that a node with `held` lacks. The heartbeat comes last, after all that it names."""
        charter = self._trust_store.current.order
        updates = [
            ReleaseUpdate(charter, envelope, payloads(release))
            for name, (release, envelope) in self.releases.items()
            if self.is_current(release) and release.order > held.releases.get(name, (0, 0))
        ]
        beat = self.heartbeat
        if beat and self.is_current(beat.statement) and beat.statement.order > held.heartbeat:
            last = updates.pop() if updates else ReleaseUpdate(charter)
            updates.append(ReleaseUpdate(charter, last.release, last.payloads, beat.envelope, self.age_s(now)))
        return updates

    def behind(self) -> bool:
        """Whether the heartbeat names a release that is not here."""
        if self.heartbeat is None or not self.is_current(beat := self.heartbeat.statement):
            return False
        held = self.held().releases
        return any(held.get(name, (0, 0)) < (beat.epoch, number) for name, number in beat.newest.items())

    def age_s(self, now: float) -> float:
        if self._aged_at is None:
            self._aged_at = now
        return min(self._age_s + now - self._aged_at, _AGE_MAX_S)

    def studio_time(self, now: float) -> float | None:
        return self.heartbeat.statement.issued_at + self.age_s(now) if self.heartbeat else None

    def status(self, now: float) -> dict[str, Any]:
        beat = self.heartbeat.statement if self.heartbeat else None
        if beat is None or not self.is_current(beat):
            why = "no heartbeat from the studio has arrived" + (" since its release key changed" if beat else "")
        elif self.age_s(now) > beat.lifetime_s:
            why = f"the studio's last heartbeat is {self.age_s(now):.0f} s old"
        else:
            why = "the studio has a newer release, which has not arrived" if self.behind() else ""
        age_s = round(self.age_s(now), 1) if beat else None
        return {"stale": bool(why), "stale_reason": why or None, "heartbeat_age_s": age_s}

    def encoded(self, now: float) -> bytes:
        envelopes = tuple(each.envelope for each in self.releases.values())
        beat = self.heartbeat.envelope if self.heartbeat else None
        return encode(_Saved(envelopes, beat, self.age_s(now), self._seams.now()))

    def _verified(
        self, envelope: bytes | None, kind: type[S], *known: SignedStatement[S] | None
    ) -> SignedStatement[S] | None:
        if envelope is None:
            return None
        same = next((each for each in known if each and each.envelope == envelope), None)
        signed = same or SignedStatement(opened(envelope, kind, self._trust_store.current), envelope)
        if signed.statement.epoch != self._trust_store.current.release_epoch:
            raise RetiredKeyError(f"the {kind.purpose} is signed by a key that the studio has replaced")
        return signed

    def _load(self) -> None:
        saved = decode(self._path.read_bytes(), _Saved)
        check_format("it", saved.format, RELEASE_FORMAT)
        for envelope in saved.releases:
            release = opened(envelope, Release, self._trust_store.current)
            self.releases[release.model] = SignedStatement(release, envelope)
        if saved.heartbeat is not None:
            beat = opened(saved.heartbeat, Heartbeat, self._trust_store.current)
            self.heartbeat = SignedStatement(beat, saved.heartbeat)
            stopped_s = self._seams.now() - saved.saved_at
            self._age_s = saved.age_s + (max(0.0, stopped_s) if math.isfinite(stopped_s) else 0.0)


def _lead(offered: SignedStatement[S] | None, held: SignedStatement[S] | None) -> int:
    """1 if `offered` is newer, -1 if it is older, and otherwise 0. A second statement under one number is older."""
    if offered is None or offered == held:
        return 0
    return 1 if held is None or offered.statement.order > held.statement.order else -1
