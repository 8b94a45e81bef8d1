"""The methods, feed and topic that carry releases. `docs/releases.md` describes them for other languages."""

from typing import Annotated

from msgspec import Meta, field

from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.wire import Bytes16, Count, Message
from peerloom.netflow.methods import Empty, Feed, Method, Topic
from peerloom.node.models.version import Hash
from peerloom.node.releases.format import SIGNED_BYTES_MAX, SMALL_BYTES_MAX, STEPS_MAX, ModelName, Order, Time
from peerloom.node.releases.model_spec import MODELS_MAX

HEARTBEAT_EVERY_S = 30.0
HEARTBEAT_LIFETIME_S = 300.0
PUSH_PAYLOAD_BYTES_MAX = 2**20

_UPDATE_BYTES_MAX = 2 * SIGNED_BYTES_MAX + PUSH_PAYLOAD_BYTES_MAX + 2**14
_ByModel = Meta(max_length=MODELS_MAX)
Running = Annotated[dict[ModelName, Hash], _ByModel]
Adoption = Annotated[dict[ModelName, dict[Hash, Count]], _ByModel]  # Followers on each version of each model.


class Held(Message):
    """The epoch and number of the newest releases and heartbeat that a node has."""

    releases: Annotated[dict[ModelName, Order], _ByModel] = field(default_factory=dict)
    heartbeat: Order = (0, 0)


class ReleaseUpdate(Message):
    """A release, a heartbeat or both, as peers pass them on. All is verified on arrival, except `age_s`."""

    charter: Order  # The sender's root and charter numbers.
    release: bytes | None = None
    payloads: Annotated[tuple[bytes, ...], Meta(max_length=STEPS_MAX)] = ()  # Some of the release's small ones.
    heartbeat: bytes | None = None
    age_s: Time = 0.0  # How long ago the studio issued the heartbeat, by the senders' steady clocks.


class ReleaseUpdates(Message):
    news: Annotated[tuple[ReleaseUpdate, ...], Meta(max_length=MODELS_MAX + 1)]  # The name is part of the protocol.


class Following(Message):
    held: Held = field(default_factory=Held)
    session: Bytes16 | None = None  # Random, and new for each feed. Without one, the follower is not counted.
    running: Running = field(default_factory=dict)


class Report(Message):
    session: Bytes16
    running: Running


class PayloadRequest(Message):
    cid: Cid


class Payload(Message):
    data: bytes


class Taken(Message):
    release: bytes | None  # The one that the edge holds for that model, if it is not the one pushed.
    missing: Annotated[tuple[Cid, ...], Meta(max_length=STEPS_MAX)]


class Census(Message):
    held: Held
    complete: bool  # Whether the edge has every small payload that its releases list.
    followers: Count
    adoption: Adoption


TOPIC = Topic("releases/news/1", ReleaseUpdate)
FOLLOW = Feed("releases/follow/1", Following, ReleaseUpdate, event_bytes_max=_UPDATE_BYTES_MAX)
PULL = Method(
    "releases/pull/1", Held, ReleaseUpdates, answer_bytes_max=(MODELS_MAX + 2) * SIGNED_BYTES_MAX, timeout_s=10
)
PAYLOAD = Method("releases/payload/1", PayloadRequest, Payload, answer_bytes_max=SMALL_BYTES_MAX + 64, timeout_s=10)
REPORT = Method("releases/report/1", Report, Empty, timeout_s=10)
PUSH = Method("releases/push/1", ReleaseUpdate, Taken, "studio", request_bytes_max=_UPDATE_BYTES_MAX, timeout_s=15)
CENSUS = Method("releases/census/1", Empty, Census, "studio", timeout_s=10)
