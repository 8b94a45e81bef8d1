"""What a studio can set about a device. The game's process and the sidecar get the same values."""

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message

_BYTES_MIN = 2**18


class DeviceOptions(Message):
    spool_bytes: int = 512 * 2**20  # Samples that wait to be sealed. Past it, new ones are dropped and counted.
    outbox_bytes: int = 128 * 2**20  # Shards that wait to be acknowledged. Past it, sealing pauses.
    seal_after_s: float = 20.0  # Shorter gives fresher data, in smaller shards that compress less well.

    def __post_init__(self) -> None:
        for name in ("spool_bytes", "outbox_bytes"):
            if type(value := getattr(self, name)) is not int or value < _BYTES_MIN:
                raise UsageError(f"{name} must be a whole number, at least {_BYTES_MIN:,}, not {value!r}")
        if not isinstance(self.seal_after_s, int | float) or not 0.05 <= self.seal_after_s <= 86_400:
            raise UsageError(f"seal_after_s must be from 0.05 to 86,400 seconds, not {self.seal_after_s!r}")

    @property
    def gather_bytes(self) -> int:
        """How much spool is sealed at once, and is worth sealing before `seal_after_s` has passed."""
        return min(self.spool_bytes // 4, 2**25)
