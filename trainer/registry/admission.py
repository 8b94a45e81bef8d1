"""How a candidate becomes a version: the offline gate, the diff, and its first place in the plan. This blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from peerloom.netflow.errors import UsageError
from peerloom.netflow.seams import Seams
from peerloom.node.model_spec import MODEL_NAME
from peerloom.node.models import Version, check_version
from peerloom.node.releases.format import Scheduled
from peerloom.trainer.candidate import Candidate, Score
from peerloom.trainer.registry.book import Book
from peerloom.trainer.registry.history import Record
from peerloom.trainer.rollout.state import State, made_stable, scheduled, staged

Judge = Callable[[Version], Score | None]


@dataclass(frozen=True)
class Terms:
    """A person's terms for a release. The trainer has none."""

    everyone: bool = False  # Skip the stages.
    at: float | None = None  # Activate for everyone at this time.
    register_only: bool = False  # Keep it for a later `promote` or `schedule`.
    force: bool = False  # Skip the offline gate, and allow a version that was rolled back.


@dataclass(frozen=True)
class Decision:
    reason: str
    released: bool = False
    retry: bool = False  # A rollout or a pin is in the way. Submit the newest candidate once the registry accepts.
    refused: bool = False  # It failed the offline gate, or was rolled back before.
    version: str | None = None  # What nodes hold, which a lossy diff makes differ from the candidate's hash.
    release: int | None = None
    payload_bytes: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # Which versions are live afterwards, and where.


def obstacle(state: State) -> str:
    """Why the trainer's candidates must wait, if they must."""
    if state.hold:
        return f"the model was {state.hold} by hand; `model pin --off` lets candidates through again"
    return f"version {state.plan.trial.version[:12]} is still rolling out" if state.plan.trial else ""


def check_unpinned(model: str, state: State) -> None:
    if state.hold == "pinned":
        raise UsageError(f"{model!r} is pinned; `peerloom model pin {model} --off` lets it change again")


def check_future(at: float, now: float) -> None:
    if not now < at < now + 10 * 366 * 86400:
        raise UsageError("the activation time must lie in the next ten years; a time with no zone is in UTC")


def admit(
    book: Book, seams: Seams, model: str, candidate: Candidate, judge: Judge | None, terms: Terms | None
) -> Decision:
    """The gate and the diff take seconds, so they run outside the lock and the state is looked at again after."""
    if not MODEL_NAME.fullmatch(model):
        raise UsageError(f"{model!r} cannot name a model: use 1 to 64 letters, digits, '_' or '-'")
    if terms and terms.at is not None:
        check_future(terms.at, seams.now())
    with book.editing(model) as before:
        record = book.history.find(model, candidate.version.hash)
        if early := _settled(book, model, before, record, terms):
            return early
    if terms is None and (twin := _withdrawn_twin(book, model, candidate)):
        return Decision(f"version {twin[:12]}, from the same data and settings, was rolled back", refused=True)
    live = book.weights.version(model, before.plan.stable) if before.plan.stable else None
    passed, verdict, score = _gate(candidate.version, live, None if terms and terms.force else judge)
    if not passed:
        return Decision(verdict, refused=True)
    record = record or _recorded(book, model, candidate, live, score)
    with book.editing(model) as state:
        known = book.history.find(model, record.hash)
        if early := _settled(book, model, state, known, terms):
            return early
        if terms is None and state.plan.stable != before.plan.stable:
            return Decision("the stable version changed while this one was judged", retry=True)
        terms = terms or Terms()
        new, inputs_of = (None if known else record), book.inputs_of(model, record)
        if terms.register_only:
            entry = book.append(model, "register", verdict, state, record=new)
        elif terms.at is not None:
            entry = book.append(
                model, "schedule", verdict, scheduled(state, Scheduled(record.hash, terms.at)), record=new
            )
        else:
            state = replace(state, hold=None)
            if terms.everyone:
                state = made_stable(state, record.hash, inputs_of)
            else:
                state = staged(state, record.hash, book.spec(model).rollout, inputs_of, seams.now(), seams.rng)
            entry = book.append(model, "publish", verdict, state, record=new)
    size = new.origin.size if new else 0
    return Decision(verdict, not terms.register_only, version=record.hash, release=entry.number, payload_bytes=size)


def _settled(book: Book, model: str, state: State, record: Record | None, terms: Terms | None) -> Decision | None:
    """The answer, where the state alone gives one."""
    plan = state.plan
    if record is not None:
        on_trial = plan.trial and plan.trial.version == record.hash and not (terms and (terms.everyone or terms.at))
        if record.hash == plan.stable or on_trial:
            return Decision(
                "it is live already, or differs from what is live by less than the fidelity gate", version=record.hash
            )
        if record.hash in book.history.withdrawn(model) and not (terms and terms.force):
            return Decision(f"version {record.hash[:12]} was rolled back before", refused=True, version=record.hash)
    if terms is None:
        return Decision(obstacle(state), retry=True) if obstacle(state) else None
    if not terms.register_only:
        check_unpinned(model, state)
    return None


def _withdrawn_twin(book: Book, model: str, candidate: Candidate) -> str | None:
    """More steps on the same data teach the same habits, so such a candidate is not tried on players again."""
    for version in book.history.withdrawn(model)[-16:] if candidate.dataset_version else ():
        record = book.history.record(model, version)
        if (record.dataset_version, record.settings) == (candidate.dataset_version, _plain(candidate.settings)):
            return version
    return None


def _gate(version: Version, live: Version | None, judge: Judge | None) -> tuple[bool, str, Score | None]:
    if live is None:
        return True, "the first version", None
    ours, theirs = (judge(version), judge(live)) if judge else (None, None)
    if ours is None and theirs is not None:
        return False, "it cannot be scored on held-out data, since its inputs or outputs are not the model's", None
    if ours is None or theirs is None:
        return True, "not compared on held-out data", ours
    scores = f"held-out score {ours.value:.4g} against the stable version's {theirs.value:.4g}"
    return ours.at_least(theirs), scores, ours


def _recorded(book: Book, model: str, candidate: Candidate, live: Version | None, score: Score | None) -> Record:
    from peerloom.trainer.diffs import Fidelity, make_diff  # Loads onnx, which the other orders do without.

    spec = book.spec(model).diffs
    samples = None if spec.lossless else candidate.samples
    hint = book.history.record(model, live.hash).hint if live else 1.0
    diff = make_diff(live, candidate.version, samples, Fidelity(spec.kl_max, spec.rms_max), int8=spec.int8, hint=hint)
    version = diff.version
    if known := book.history.find(model, version.hash):
        return known
    check_version(version)
    try:
        scores = {
            str(name): float(value) for name, value in (candidate.scores or (score.means() if score else {})).items()
        }
    except (TypeError, ValueError) as error:
        raise UsageError(f"each score must be a number: {error}") from error
    parent = live.hash if live else None
    return Record(
        book.weights.add(None if diff.is_snapshot else parent, version, diff.payload),
        parent,
        candidate.version.hash,
        version.signature,
        version.parameters,
        version.size_bytes,
        str(candidate.dataset_version),
        _plain(candidate.settings),
        {name: value for name, value in scores.items() if math.isfinite(value)},
        {name: float(error) for name, error in diff.fidelity.items()},
        diff.hint,
    )


def _plain(settings: dict[str, object]) -> dict[str, object]:
    """As JSON would hold them. What it cannot hold is kept as text."""
    return msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str), type=dict[str, object])
