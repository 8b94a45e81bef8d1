"""Changes to a model's state. Each is logged, numbered and signed in one transaction. Everything here blocks."""

import contextlib
import functools
from collections.abc import Iterator

from msgspec.structs import replace

from peerloom.datavault.artifacts import Artifact
from peerloom.netflow.errors import MalformedError, UsageError
from peerloom.netflow.signing import unverified_payload
from peerloom.netflow.wire import decode
from peerloom.node.model_spec import MODELS_MAX, ModelSpec, models_of
from peerloom.node.releases.format import Heartbeat, Plan, Release, Statement, opened, sign
from peerloom.node.releases.protocol import HEARTBEAT_LIFETIME_S
from peerloom.node.studio import Studio
from peerloom.trainer.registry.chains import listed_steps
from peerloom.trainer.registry.history import Action, Entry, History, Record
from peerloom.trainer.registry.older_builds import hidden_versions
from peerloom.trainer.registry.weights import Weights
from peerloom.trainer.rollout.comparison import Comparison
from peerloom.trainer.rollout.state import SignatureOf, State, made_stable

NUMBER_MAX = 2**53  # Numbers stay exact in JavaScript. Only a stolen key gets near this.


def release_in(envelope: bytes) -> Release:
    """For the registry's own releases, which need no verifying."""
    return decode(unverified_payload(envelope), Release)


class Book:
    def __init__(self, studio: Studio) -> None:
        folder = studio.home / "registry"
        folder.mkdir(exist_ok=True)
        self._studio = studio
        self.history = History(folder / "history.db", studio.seams.disk)
        self.weights = Weights(folder, studio.seams, self.history)

    def spec(self, model: str) -> ModelSpec:
        """A model that the project file does not declare has the default settings."""
        return models_of(self._studio.trust.trust).get(model, ModelSpec())

    def known(self, model: str) -> Entry:
        if (entry := self.history.last(model)) is None:
            names = ", ".join(self.history.models()) or "none yet"
            raise UsageError(f"no version of a model named {model!r} has been published; the registry has: {names}")
        return entry

    def signature_of(self, model: str, new: Record | None = None) -> SignatureOf:
        return functools.cache(lambda version: self._record(model, new, version).signature)

    @contextlib.contextmanager
    def editing(self, model: str) -> Iterator[State]:
        """Hold the lock, and give the model's state with any scheduled version that is due made stable."""
        with self.history.locked():
            last = self.history.last(model)
            state = last.state if last else State()
            order = state.plan.scheduled
            if order and order.at <= self._studio.seams.now():
                active = made_stable(state, order.version, self.signature_of(model))
                state = self.append(model, "activate", "its time came", active, at=order.at).state
            yield state

    def append(
        self,
        model: str,
        action: Action,
        reason: str,
        state: State,
        *,
        record: Record | None = None,
        withdrawn: str | None = None,
        comparison: Comparison | None = None,
        at: float | None = None,
        above: int = 0,
    ) -> Entry:
        """Log a change under the lock. If it changes what nodes should run, sign a release too."""
        studio, last = self._studio, self.history.last(model)
        if last is None and len(self.history.models()) >= MODELS_MAX:
            raise UsageError(f"a network has at most {MODELS_MAX} models")
        epoch, number = (last.epoch, last.number) if last else (0, 0)
        now = studio.seams.now()
        plans = (entry.state.plan for entry in self.history.entries(model))
        hidden = hidden_versions(state.plan, plans, record.hash if record else None, self.signature_of(model, record))
        state = replace(state, plan=replace(state.plan, hidden=hidden))
        if action == "re-sign" or state.plan != (last.state.plan if last else Plan()):
            if epoch != studio.trust.trust.release_epoch:  # Leave behind any number that a stolen key forced.
                epoch, number = studio.trust.trust.release_epoch, min(number, self.history.count(model))
            number = max(number, above) + 1
            record_of = functools.partial(self._record, model, record)
            steps, snapshots = listed_steps(
                state.plan.versions,
                lambda version: record_of(version).origin,
                lambda version: record_of(version).weight_bytes,
                [
                    step
                    for step in state.snapshots
                    if self.weights.has_payload(step) and not self.history.is_dropped(step)
                ],
                functools.partial(self.weights.add_snapshot, model),
                self.history.is_dropped,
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
        entry = Entry(identity, model, at or now, action, reason, epoch, number, state, record, withdrawn, comparison)
        self.history.append(entry)
        return entry

    def bring_up_to_date(self) -> dict[str, Entry]:
        """Activate what is due, and sign again what a retired key or lost machine signed. Returns the last entries."""
        for model in self.history.models():
            if self._is_overdue(model) or self._needs_signing(model):
                with self.editing(model) as state:
                    if reason := self._needs_signing(model):
                        self.append(model, "re-sign", reason, state)
        return {model: self.known(model) for model in self.history.models()}

    def outrank(self, envelope: bytes) -> None:
        """Sign the live state again, above a release that an edge holds and this registry did not make."""
        theirs = opened(envelope, Release, self._studio.trust.trust)
        with self.editing(theirs.model) as state:
            ours = self.history.heads().get(theirs.model)
            if ours is None or ours.envelope == envelope or release_in(ours.envelope).order > theirs.order:
                return  # Another process of this studio got there first.
            advice = "If no other copy of the studio made it, the release key is stolen: run `network rotate-key`"
            if theirs.number >= NUMBER_MAX:
                raise UsageError(f"the edges hold release {theirs.number} of {theirs.model!r}. {advice}")
            reason = f"an edge held a release {theirs.number} that this registry did not make. {advice}"
            self.append(theirs.model, "re-sign", reason, state, above=theirs.number)

    def heartbeat(self, sending: Release | None = None) -> tuple[Heartbeat, bytes]:
        """Names only releases that an edge has or is being sent, so that no honest edge seems to withhold."""
        trust, now = self._studio.trust.trust, self._studio.seams.now()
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
        """Those that the edges are to drop. They are marked under the lock, so no later release can list them."""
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
        last = self.known(model)
        if last.number and model not in self.history.heads():
            return "the registry was recovered"
        return "the release key changed" if last.number and last.epoch < self._studio.trust.trust.release_epoch else ""

    def _record(self, model: str, new: Record | None, version: str) -> Record:
        return new if new and new.hash == version else self.history.record(model, version)

    def _signed(self, statement: Statement) -> bytes:
        """Checked as nodes will check it, so that nothing is logged that they would refuse."""
        trust, key = self._studio.trust.trust, self._studio.keys.release
        if key.public != trust.root.release_key:
            raise UsageError("this home lacks the network's current release key; restore it from the key backup")
        envelope = sign(statement, key, trust.network)
        try:
            opened(envelope, type(statement), trust)
        except MalformedError as error:
            raise UsageError(f"the {statement.purpose} would be past a limit: {error}") from error
        return envelope
