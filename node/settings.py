"""A daemon's settings. Flags override the environment, which overrides `node.toml` in the home."""

from peerloom.netflow.wire import Message


class Settings(Message):
    listen: tuple[str, ...] = ()  # By default, the ports of the edge's addresses in the charter.
    announce: tuple[str, ...] = ()  # By default, the edge's addresses in the charter.
    quota_bytes: int | None = None
