"""Changes to a model's state. Each is logged, numbered and signed in one transaction. Everything here blocks."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from peerloom.datavault.artifacts import Artifact
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.wire import decode
from peerloom.netflow.signing import unverified_payload
from peerloom.node.releases.experiment import VALUES_RELEASE
from peerloom.node.releases.format import Heartbeat, Release, ReleasePlan, Statement, Step, opened, sign
from peerloom.node.releases.model_spec import MODELS_MAX, ModelSpec, models_of
from peerloom.node.releases.protocol import HEARTBEAT_LIFETIME_S
from peerloom.node.releases.trusted import SignedStatement
from peerloom.node.studio import Studio
from peerloom.trainer.registry.chains import listed_steps
from peerloom.trainer.registry.model_log import Action, LogEntry, ModelLog, VersionRecord
from peerloom.trainer.registry.older_builds import hidden_versions
from peerloom.trainer.registry.rollout.comparison import Comparison
from peerloom.trainer.registry.rollout.state import ModelReleaseState, SignatureOf, made_stable
from peerloom.trainer.registry.weights import WeightStore

NUMBER_MAX = 2**52  # Numbers stay exact in JavaScript. Only a stolen key gets near this.
STOLEN_KEY_ADVICE = "If no other copy of the studio made it, the release key is stolen: run `network rotate-key`"
_RECENT_ENTRIES = 256  # How far back the entry of an edge's release is looked for.


class OutrankedError(UsageError):
    """Another copy of the studio released the same model first."""


def _outranked(release: Release) -> str:
    """Names the counter that holds the highest number which this home has knowingly signed above."""
    return f"outranked/{release.model}/{release.epoch}"


def release_in(envelope: bytes) -> Release:
    """Decode one of the registry's own releases, without verifying its signature."""
    return decode(unverified_payload(envelope), Release)


class ReleaseSigner:
    def __init__(self, studio: Studio) -> None:
        folder = studio.home / "registry"
        folder.mkdir(exist_ok=True)
        self._studio = studio
        self.history = ModelLog(folder / "history.db", studio.seams.disk)
        self.weights = WeightStore(folder, studio.seams, self.history)
        # Both are replaced whole, since several threads read them.
        self._seen: dict[bytes, Release] = {}  # What edges hold besides the release last pushed, by envelope.
        self.unlogged: dict[str, SignedStatement[Release]] = {}  # Each model's newest such release that the log lacks.

    def spec(self, model: str) -> ModelSpec:
        """A model that the project file does not declare has the default settings."""
        return models_of(self._studio.trust_store.current).get(model, ModelSpec())

    def known(self, model: str) -> LogEntry:
        if (entry := self.history.last(model)) is None:
            names = ", ".join(name for name in self.history.models() if name != VALUES_RELEASE) or "none yet"
            raise UsageError(f"no version of a model named {model!r} has been published; the registry has: {names}")
        return entry

    def signature_of(self, model: str, new: VersionRecord | None = None) -> SignatureOf:
        return functools.cache(lambda version: self._record(model, new, version).signature)

    @contextlib.contextmanager
    def editing(self, model: str) -> Iterator[ModelReleaseState]:
        """Hold the lock, and give the model's state with any scheduled version that is due made stable."""
        with self.history.locked():
            last = self.history.last(model)
            state = last.state if last else ModelReleaseState()
            order = state.plan.scheduled
            if order and order.at <= self._studio.seams.now() and model not in self.unlogged:
                active = made_stable(state, order.version, self.signature_of(model))
                state = self.append(model, "activate", "its time came", active, at=order.at).state
            yield state

    def append(
        self,
        model: str,
        action: Action,
        reason: str,
        state: ModelReleaseState,
        *,
        record: VersionRecord | None = None,
        withdrawn: str | None = None,
        comparison: Comparison | None = None,
        at: float | None = None,
        outranks: bool = False,
    ) -> LogEntry:
        """Log a change under the lock. If it changes what nodes should run, sign a release too.

        While the edges hold a release that the log lacks, only a change that `outranks` it is allowed, or one that
        names the version for everyone.
        """
        studio, last = self._studio, self.history.last(model)
        if last is None and len(self.history.models()) >= MODELS_MAX:
            raise UsageError(f"a network has at most {MODELS_MAX} models")
        epoch, number = (last.epoch, last.number) if last else (0, 0)
        now = studio.seams.now()
        plans = (entry.state.plan for entry in self.history.entries(model))
        hidden = hidden_versions(state.plan, plans, record.hash if record else None, self.signature_of(model, record))
        state = replace(state, plan=replace(state.plan, hidden=hidden))
        plan, unlogged = last.state.plan if last else ReleasePlan(), self.unlogged.get(model)
        if unlogged and action != "register":
            names_stable = action == "pin" or (action in ("publish", "promote") and state.plan.stable != plan.stable)
            if not (outranks := outranks or names_stable):
                raise UsageError(self.problem(model))
            self.history.set_counter(_outranked(unlogged.statement), unlogged.statement.number)
            self.unlogged = {name: each for name, each in self.unlogged.items() if name != model}
        if outranks or action == "re-sign" or state.plan != plan:
            if epoch != studio.trust_store.current.release_epoch:  # Leave behind any number that a stolen key forced.
                epoch, number = studio.trust_store.current.release_epoch, min(number, self.history.count(model))
            taken = [each.number for each, _ in self.newest_seen(model) if each.epoch == epoch]
            number = max([number, *taken]) + 1
            record_of = functools.partial(self._record, model, record)
            steps, snapshots = listed_steps(
                state.plan.versions,
                functools.partial(self._origin, model, record),
                lambda version: record_of(version).weight_bytes,
                [step for step in state.snapshots if self.weights.has_payload(step)],
                functools.partial(self.weights.add_snapshot, model),
                self.history.is_dropped,
                is_frequent=self.spec(model).task_entry.learns_by_playing,
            )
            state = replace(state, snapshots=snapshots)
            signatures = {version: record_of(version).signature for version in state.plan.versions}
            release = Release(
                epoch=epoch,
                number=number,
                issued_at=now,
                model=model,
                plan=state.plan,
                signatures=signatures,
                steps=steps,
            )
            self.history.set_head(model, self._signed(release))
        identity = studio.seams.rng.randbytes(16)
        entry = LogEntry(
            identity, model, at or now, action, reason, epoch, number, state, record, withdrawn, comparison
        )
        self.history.append(entry)
        return entry

    def restated(self, entry: LogEntry, reason: str) -> LogEntry:
        """An entry that repeats the state of an earlier one."""
        identity = self._studio.seams.rng.randbytes(16)
        return LogEntry(identity, entry.model, entry.at, "re-sign", reason, entry.epoch, entry.number, entry.state)

    def bring_up_to_date(self, may_sign_again: bool = True) -> dict[str, LogEntry]:
        """Activate what is due, and sign again what a retired key or lost machine signed. Returns the last entries."""
        for model in self.history.models():
            if model not in self.unlogged and (self._is_overdue(model) or self._needs_signing(model)):
                with self.editing(model) as state:
                    if may_sign_again and (reason := self._needs_signing(model)):
                        self.append(model, "re-sign", reason, state)
        return {model: self.known(model) for model in self.history.models()}

    def note_release(self, release: Release, envelope: bytes, *, retired_too: bool = False) -> None:
        """Remember that an edge holds this release. One that cannot be outranked is left to a rotation."""
        if release.number < NUMBER_MAX and (
            retired_too or release.epoch == self._studio.trust_store.current.release_epoch
        ):
            self._seen = {**self._seen, envelope: release}

    def forget_retired_releases(self) -> None:
        """Forget the releases seen under a rotated key. That is how a studio disowns what a stolen key has signed."""
        epoch = self._studio.trust_store.current.release_epoch
        self._seen = {envelope: release for envelope, release in self._seen.items() if release.epoch == epoch}

    def newest_seen(self, model: str) -> list[SignedStatement[Release]]:
        """The highest release that an edge was seen to hold. Several, if two copies of the studio used one number."""
        seen = [
            SignedStatement(release, envelope) for envelope, release in self._seen.items() if release.model == model
        ]
        return [each for each in seen if all(each.statement.order >= other.order for other, _ in seen)]

    def find_unlogged(self) -> list[SignedStatement[Release]]:
        """Update `unlogged`, and return its releases."""
        unlogged, heads = {}, self.history.heads()
        for envelope, release in sorted(self._seen.items(), key=lambda item: item[1].order):
            head = heads.get(release.model)
            if head and head.pushed and (head.pushed == envelope or release_in(head.pushed).order > release.order):
                self._seen = {key: each for key, each in self._seen.items() if key != envelope}
            elif release.number > self.history.counter(_outranked(release)) and not any(
                entry.states(release)
                for entry in itertools.islice(self.history.entries(release.model), _RECENT_ENTRIES)
            ):
                unlogged[release.model] = SignedStatement(release, envelope)
        self.unlogged = unlogged
        return list(unlogged.values())

    def problem(self, model: str) -> str | None:
        if (unlogged := self.unlogged.get(model)) is None:
            return None
        return (
            f"release {unlogged.statement.number} of {model!r} reached the edges, but this home's log lacks it and "
            "may be out of date, so nothing is signed for that model. To go on, name the version that everyone is to "
            f"run, with `model publish --all` or `model pin`. {STOLEN_KEY_ADVICE}"
        )

    def check_own(self, envelope: bytes) -> None:
        """An edge holds this release in place of the one that it was sent. Raises unless this home made it."""
        theirs = opened(envelope, Release, self._studio.trust_store.current)
        head = self.history.heads().get(theirs.model)
        if head and (head.envelope == envelope or release_in(head.envelope).order > theirs.order):
            return  # Another process of this home got there first.
        self.note_release(theirs, envelope)
        error = UsageError if theirs.number >= NUMBER_MAX else OutrankedError
        raise error(f"an edge holds another release {theirs.number} of {theirs.model!r}. {STOLEN_KEY_ADVICE}")

    def pass_heartbeat(self, number: int) -> bool:
        """Count on from a heartbeat that an edge holds. Returns whether it is newer than any that this home signed."""
        with self.history.locked():
            if is_newer := number > self.history.counter("heartbeat"):
                self.history.set_counter("heartbeat", number)
        return is_newer

    def heartbeat(self, sending: Release | None = None) -> tuple[Heartbeat, bytes]:
        """Names only releases that an edge has or is being sent, so that no honest edge seems to withhold."""
        trust, now = self._studio.trust_store.current, self._studio.seams.now()
        epoch = trust.release_epoch
        with self.history.locked():
            out = [release_in(head.pushed) for head in self.history.heads().values() if head.pushed]
            newest = {each.model: each.number for each in (*out, sending) if each and each.epoch == epoch}
            # Counting from the clock keeps a recovered registry ahead of the lost one.
            number = max(self.history.counter("heartbeat") + 1, int(now * 1000))
            self.history.set_counter("heartbeat", number)
        beat = Heartbeat(
            epoch=epoch,
            number=number,
            issued_at=now,
            newest=newest,
            charter=trust.order,
            lifetime_s=HEARTBEAT_LIFETIME_S,
        )
        return beat, self._signed(beat)

    def give_up_artifacts(self) -> list[Artifact]:
        """The payloads that the edges are to delete. They are marked under the lock, so no later release lists them."""
        artifacts = []
        with self.history.locked():
            for model, head in self.history.heads().items():
                if head.pushed == head.envelope:
                    listed = {step.artifact for step in release_in(head.envelope).steps}
                    artifacts += [artifact for artifact in self.history.expendable(model) if artifact not in listed]
            for artifact in artifacts:
                self.history.set_dropped(artifact)
        return artifacts

    def _is_overdue(self, model: str) -> bool:
        order = self.known(model).state.plan.scheduled
        return order is not None and order.at <= self._studio.seams.now()

    def _needs_signing(self, model: str) -> str:
        """Why the model's state must be signed again, or "" if it need not be."""
        last = self.known(model)
        if last.number and model not in self.history.heads():
            return "the registry caught up with the network"
        if last.number and last.epoch < self._studio.trust_store.current.release_epoch:
            return "the release key changed"
        return ""

    def _record(self, model: str, new: VersionRecord | None, version: str) -> VersionRecord:
        return new if new and new.hash == version else self.history.record(model, version)

    def _origin(self, model: str, new: VersionRecord | None, version: str) -> Step | None:
        record = new if new and new.hash == version else self.history.find(model, version)
        return record.origin if record and record.hash == version else None

    def _signed(self, statement: Statement) -> bytes:
        """Sign a release and check it as nodes will, so that nothing is logged that they would refuse."""
        trust, key = self._studio.trust_store.current, self._studio.keys.release
        if key.public != trust.root.release_key:
            raise UsageError("this home lacks the network's current release key; restore it from the key backup")
        envelope = sign(statement, key, trust.network)
        try:
            opened(envelope, type(statement), trust)
        except MalformedError as error:
            raise UsageError(f"the {statement.purpose} would be past a limit: {error}") from error
        return envelope
