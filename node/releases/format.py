"""What the release key signs: releases and heartbeats.

A release is a model's whole state, so a node needs only the newest, and parts of two cannot be mixed.
Both are ordered by key epoch, then number: whatever a stolen key has signed, its successor's first release is newer.
"""

from typing import Annotated, ClassVar, TypeVar

from msgspec import Meta
from msgspec.structs import asdict, force_setattr

from peerloom.datavault.artifacts import Artifact
from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.wire import Bytes16, Count, Message, check_format, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.netflow.signing import SigningKey, unverified_payload, verify
from peerloom.node.models.version import Hash, Signature
from peerloom.node.releases.experiment import VALUES_MAX, Experiment, ReleasedValue
from peerloom.node.releases.model_spec import MODEL_NAME, MODELS_MAX

RELEASE_FORMAT = 1
SIGNED_BYTES_MAX = 96 * 2**10  # A release with a full chain takes about 8 KiB.
SMALL_BYTES_MAX = 256 * 2**10  # A payload up to this size travels with its release. A larger one is an artifact.
STEPS_MAX = 256
EARLIER_MAX = 3
VERSIONS_MAX = 7  # In one plan. Their chains of diffs then stay within `STEPS_MAX`.

ModelName = Annotated[str, Meta(pattern=rf"\A{MODEL_NAME.pattern}\Z")]
Time = Annotated[float, Meta(ge=0, le=2**37)]  # Seconds since 1970, by the studio's clock.
Order = tuple[Count, Count]  # Epoch, number.


class Step(Message):
    """A payload that makes `target`: a diff from `base`, or a snapshot if there is none."""

    base: Hash | None
    target: Hash
    size: Count
    cid: Cid  # Of the whole payload.
    artifact: Artifact | None = None  # None for a small payload, which the edges' relays hold.


class Trial(Message):
    """One stage of a rollout. `percent` of nodes run `version`, and the others are its control group."""

    version: Hash
    percent: Annotated[float, Meta(gt=0, lt=100)]
    salt: Bytes16  # The same through a rollout, so that each stage's cohort contains the one before.
    stage_id: Bytes16  # New for each stage, so that its outcomes are judged alone.


class Scheduled(Message):
    """A version that every node fetches now and runs from `at`."""

    version: Hash
    at: Time


class ReleasePlan(Message):
    """Which version runs where, from when."""

    stable: Hash | None = None  # None until a first version is due. The game's fallback answers.
    trial: Trial | None = None
    scheduled: Scheduled | None = None
    earlier: Annotated[tuple[Hash, ...], Meta(max_length=EARLIER_MAX)] = ()  # For older inputs or outputs.
    hidden: Annotated[tuple[Hash, ...], Meta(max_length=VERSIONS_MAX)] = ()  # From games of Peerloom 0.2.0.
    experiment: Experiment | None = None  # Over versions. A plan that has one has no trial and nothing scheduled.
    values: Annotated[tuple[ReleasedValue, ...], Meta(max_length=VALUES_MAX)] = ()  # Only in `VALUES_RELEASE`.

    @property
    def versions(self) -> list[str]:
        named = (self.stable, self.trial and self.trial.version, self.scheduled and self.scheduled.version)
        arms = [arm.choice for arm in self.experiment.arms] if self.experiment else []
        return list(dict.fromkeys(version for version in (*named, *arms, *self.earlier) if version))

    def for_0_2_0(self) -> "ReleasePlan":
        """The plan for games of 0.2.0: no experiment, and no version whose outputs they would take and break on."""
        stable, *earlier = [each for each in (self.stable, *self.earlier) if each not in self.hidden] or [None]
        trial = self.trial if self.trial and self.trial.version not in self.hidden and stable == self.stable else None
        scheduled = self.scheduled if self.scheduled and self.scheduled.version not in self.hidden else None
        return ReleasePlan(stable, trial, scheduled, tuple(filter(None, earlier)))


Signatures = Annotated[dict[Hash, Signature], Meta(max_length=VERSIONS_MAX)]  # Of a plan's versions.


class FullPlan(Message):
    plan: ReleasePlan
    signatures: Signatures


class Statement(Message, kw_only=True):
    purpose: ClassVar[str]
    epoch: Count
    number: Count
    issued_at: Time
    format: int = RELEASE_FORMAT

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch, self.number


class Release(Statement, kw_only=True):
    purpose: ClassVar[str] = "release"
    model: ModelName
    plan: ReleasePlan
    signatures: Signatures
    steps: Annotated[tuple[Step, ...], Meta(max_length=STEPS_MAX)]
    full: FullPlan | None = None  # Only in the encoding, where `plan` and `signatures` are what games of 0.2.0 may see.

    def __post_init__(self) -> None:
        if self.full is not None:
            for name, value in (("plan", self.full.plan), ("signatures", self.full.signatures), ("full", None)):
                force_setattr(self, name, value)
        if set(self.signatures) != set(self.plan.versions):
            raise ValueError("a release gives the inputs and outputs of exactly its live versions")
        for step in self.steps:
            if step.size > SMALL_BYTES_MAX if step.artifact is None else step.size != step.artifact.size:
                raise ValueError("a step's size does not suit its payload")

    @property
    def small_payloads(self) -> list[bytes]:
        return [step.cid for step in self.steps if step.artifact is None]


class Heartbeat(Statement, kw_only=True):
    """Says that nothing newer exists. A node that has heard none for `lifetime_s` reports itself stale."""

    purpose: ClassVar[str] = "heartbeat"
    newest: Annotated[dict[ModelName, Count], Meta(max_length=MODELS_MAX)]  # Release numbers, in this epoch.
    charter: Order  # The newest, so that a revoked edge cannot pass releases on and hide its revocation.
    lifetime_s: Annotated[float, Meta(gt=0, le=86400)]


S = TypeVar("S", bound=Statement)


def sign(statement: Statement, key: SigningKey, network: bytes) -> bytes:
    fields = asdict(statement)
    if isinstance(statement, Release) and (statement.plan.hidden or statement.plan.experiment):
        plan = statement.plan.for_0_2_0()
        signatures = {version: statement.signatures[version] for version in plan.versions}
        fields |= {"plan": plan, "signatures": signatures, "full": FullPlan(statement.plan, statement.signatures)}
    return key.sign(statement.purpose, network, encode(fields))


def opened(signed: bytes, kind: type[S], trust: Trust) -> S:
    """The statement, if the release key of its epoch signed it. That key may since have been retired."""
    if len(signed) > SIGNED_BYTES_MAX:
        raise MalformedError(f"a {kind.purpose} has {len(signed)} bytes, and the limit is {SIGNED_BYTES_MAX}")
    head = decode(unverified_payload(signed), Statement)
    if not 1 <= head.epoch <= trust.release_epoch:
        raise UntrustedError(f"the {kind.purpose} is of key epoch {head.epoch}, which the charter does not know")
    payload = verify(trust.roots[head.epoch - 1].release_key, kind.purpose, trust.network, signed)
    check_format(f"a {kind.purpose}", head.format, RELEASE_FORMAT)
    return decode(payload, kind)
