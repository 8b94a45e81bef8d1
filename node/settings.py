"""A daemon's settings. Flags override the environment, which overrides `node.toml` in the home."""

from peerloom.netflow.wire import Message
from peerloom.node.capture import DeviceOptions

_DEVICE = DeviceOptions()


class Settings(Message):
    listen: tuple[str, ...] = ()  # By default, the ports of the edge's addresses in the charter.
    announce: tuple[str, ...] = ()  # By default, the edge's addresses in the charter.
    quota_bytes: int | None = None
    api_port: int = 0  # Of the local HTTP API, on loopback. 0 takes any free port; `api.json` in the home names it.
    build: str = ""  # The game build that samples recorded through the API carry.
    spool_bytes: int = _DEVICE.spool_bytes
    outbox_bytes: int = _DEVICE.outbox_bytes
    seal_after_s: float = _DEVICE.seal_after_s
