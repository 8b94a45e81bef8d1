"""Limits on the resources that other peers may use. Members are exempt from all but the bandwidth caps.

A "source" is an IPv4 address or an IPv6 /64. Loopback counts towards the totals only, so that a development
network, or a proxy on the same machine, is not mistaken for one greedy player.
"""

from dataclasses import dataclass, fields

from peerloom.netflow.base.errors import UsageError

# Part of the protocol. A caller opens at most half, since the server may still count a stream that it abandoned.
NON_MEMBER_STREAMS_MAX = 32
MEMBER_STREAMS_MAX = 512

REQUEST_BYTES = 2**16  # This many bytes, either way, count as one more request. So 200 a second are 100 Mbit.


@dataclass(frozen=True)
class Limits:
    connections_max: int = 4096
    source_connections_max: int = 512  # A LAN party, or a carrier's NAT.
    source_connects_per_s: float = 20.0  # After a burst of source_connections_max.
    connection_requests_per_s: float = 200.0  # Faster callers are slowed, not refused.
    source_requests_per_s: float = 1000.0
    held_bytes_max: int = 256 * 2**20  # Requests and answers in memory.
    source_held_bytes_max: int = 64 * 2**20
    upload_bytes_per_s: float | None = None  # All that this peer sends. None is no cap.
    download_bytes_per_s: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not value > 0:
                raise UsageError(f"the limit {field.name} must be above zero, not {value}")
