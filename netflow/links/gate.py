"""Limits on non-members, for each source address and in total. No I/O: the time is an argument.

When a total runs out, the source that holds most is evicted, so one flooder cannot lock others out. Within a source,
the oldest reservation is evicted once it is EVICTABLE_AFTER_S old, so a flooder cannot lock out those at its address.
"""

import hashlib
import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.rate_limits import TokenBucket
from peerloom.netflow.links.sockets.address import parse_address, parse_network, source_of

LOOPBACK = "loopback"
UNKNOWN = "unknown"  # The one source of all callers whose forwarded address cannot be read.
EVICTABLE_AFTER_S = 10.0
_FRAMES_PER_REQUEST = 10  # Small frames allowed for each request. An honest call takes about four.
_SOURCES_SWEEP = 1024


@dataclass(eq=False, slots=True)
class Reservation:
    source: str
    amount: int
    since: float
    evict: Callable[[], None]


class FairShareLimit:
    def __init__(self, total_max: int, source_max: int) -> None:
        self.total = 0
        self._total_max = total_max
        self._source_max = source_max
        self._reservations: dict[str, dict[Reservation, None]] = {}  # Oldest first.
        self._held: dict[str, int] = {}

    def reserve(self, source: str, amount: int, now: float, evict: Callable[[], None]) -> Reservation | None:
        """Take `amount`, or return None. `evict` is called if it is later taken back."""
        source_max = self._total_max if source == LOOPBACK else min(self._source_max, self._total_max)
        amount = min(amount, source_max)
        while True:
            own = self._held.get(source, 0) + amount
            if own <= source_max and self.total + amount <= self._total_max:
                break
            heaviest = source if own > source_max else max(self._held, key=self._held.__getitem__)
            oldest = next(iter(self._reservations[heaviest]))
            if self._held[heaviest] <= own and now - oldest.since < EVICTABLE_AFTER_S:
                return None
            self.release(oldest)
            oldest.evict()
        reservation = Reservation(source, amount, now, evict)
        self._reservations.setdefault(source, {})[reservation] = None
        self._held[source] = own
        self.total += amount
        return reservation

    def release(self, reservation: Reservation | None) -> None:
        """A reservation that is no longer held is ignored."""
        if reservation is None or reservation not in self._reservations.get(reservation.source, ()):
            return
        del self._reservations[reservation.source][reservation]
        self._held[reservation.source] -= reservation.amount
        self.total -= reservation.amount
        if not self._reservations[reservation.source]:
            del self._reservations[reservation.source], self._held[reservation.source]


class SourceBuckets:
    """A token bucket for each source. Full ones are forgotten, so the table grows only with recent use."""

    def __init__(self, rate: float, burst: float) -> None:
        self.rate = rate
        self._burst = burst
        self._buckets: dict[str, TokenBucket] = {}
        self._sweep_at = _SOURCES_SWEEP

    def of(self, source: str, now: float) -> TokenBucket:
        if source not in self._buckets:
            if len(self._buckets) >= self._sweep_at:
                self._buckets = {key: bucket for key, bucket in self._buckets.items() if not bucket.is_full(now)}
                self._sweep_at = max(_SOURCES_SWEEP, 2 * len(self._buckets))
            self._buckets[source] = TokenBucket(self.rate, self._burst, now)
        return self._buckets[source]


class RateLimiter:
    """Limits one connection by its own rate, and by a rate that all connections from its source share.

    A connection that keeps to an even split of the shared rate never waits for what the others have spent.
    """

    def __init__(self, rate: float, source: str, sources: SourceBuckets, connections_max: int) -> None:
        self._own = TokenBucket(rate, 2 * rate)
        self._split = TokenBucket(sources.rate / connections_max, 5 * sources.rate / connections_max)
        self._source = source
        self._sources = sources

    def spend(self, amount: float, now: float) -> float:
        """Returns the seconds to delay the connection."""
        shared_s = 0.0 if self._source == LOOPBACK else self._sources.of(self._source, now).borrow(amount, now)
        return max(min(shared_s, self._split.borrow(amount, now)), self._own.borrow(amount, now))


def _forwarded_ip(entry: str) -> str | None:
    """Some proxies add the caller's port."""
    try:
        return str(ipaddress.ip_address(entry))
    except ValueError:
        try:
            return str(ipaddress.ip_address(parse_address(entry).host))
        except (ValueError, UsageError):
            return None


class ConnectionGate:
    def __init__(self, limits: Limits, secret: bytes, trusted_proxies: Sequence[str] = ()) -> None:
        self.connections = FairShareLimit(limits.connections_max, limits.source_connections_max)
        self.held_bytes = FairShareLimit(limits.held_bytes_max, limits.source_held_bytes_max)
        self._limits = limits
        self._connects = SourceBuckets(limits.source_connects_per_s, limits.source_connections_max)
        self._requests = SourceBuckets(limits.source_requests_per_s, 2 * limits.source_requests_per_s)
        frames_per_s = _FRAMES_PER_REQUEST * limits.source_requests_per_s
        self._small_frames = SourceBuckets(frames_per_s, frames_per_s)
        self._secret = secret
        self._proxies = [parse_network(text) for text in trusted_proxies]

    def is_trusted_proxy(self, host: str) -> bool:
        ip = ipaddress.ip_address(host)
        return any((getattr(ip, "ipv4_mapped", None) or ip) in network for network in self._proxies)

    def source(self, host: str, forwarded: Sequence[str] = ()) -> str:
        """A name for the caller's address that means nothing outside this run of the process.

        `forwarded` is X-Forwarded-For, to which each proxy appends the address of its caller. It is read from the end,
        and only as far as trusted proxies wrote it. A trusted proxy that names nobody counts as loopback.
        """
        for entry in reversed(forwarded):
            if not self.is_trusted_proxy(host):
                break
            if (caller := _forwarded_ip(entry)) is None:
                return UNKNOWN
            host = caller
        source = None if self.is_trusted_proxy(host) else source_of(host)
        return LOOPBACK if source is None else hashlib.blake2b(source, key=self._secret, digest_size=8).hexdigest()

    def may_connect(self, source: str, now: float) -> bool:
        return source == LOOPBACK or self._connects.of(source, now).take(1, now)

    def request_rate(self, source: str) -> RateLimiter:
        rate = self._limits.connection_requests_per_s
        return RateLimiter(rate, source, self._requests, self._limits.source_connections_max)

    def small_frame_rate(self, source: str) -> RateLimiter:
        """Limits small frames of any kind, such as pings, which the limit on requests would miss."""
        rate = _FRAMES_PER_REQUEST * self._limits.connection_requests_per_s
        return RateLimiter(rate, source, self._small_frames, self._limits.source_connections_max)
