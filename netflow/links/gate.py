"""Rations for strangers, by source and in total. Rules only: the time is an argument.

When something runs out, the source that holds most gives way, so one flooder cannot lock others out. Within a
source, the oldest holder gives way once it has had its turn, so neither can a flooder lock out its neighbours.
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
TURN_S = 10.0
_CHORES = 10  # Small frames allowed for each request. An honest call takes about four.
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
        self._claims: dict[str, dict[Reservation, None]] = {}  # Oldest first.
        self._held: dict[str, int] = {}

    def claim(self, source: str, amount: int, now: float, evict: Callable[[], None]) -> Reservation | None:
        """Take `amount`, or return None. `evict` is called if it is later taken back."""
        source_max = self._total_max if source == LOOPBACK else min(self._source_max, self._total_max)
        amount = min(amount, source_max)
        while True:
            own = self._held.get(source, 0) + amount
            if own <= source_max and self.total + amount <= self._total_max:
                break
            heaviest = source if own > source_max else max(self._held, key=self._held.__getitem__)
            oldest = next(iter(self._claims[heaviest]))
            if self._held[heaviest] <= own and now - oldest.since < TURN_S:
                return None
            self.release(oldest)
            oldest.evict()
        claim = Reservation(source, amount, now, evict)
        self._claims.setdefault(source, {})[claim] = None
        self._held[source] = own
        self.total += amount
        return claim

    def release(self, claim: Reservation | None) -> None:
        """A claim that is no longer held is ignored."""
        if claim is None or claim not in self._claims.get(claim.source, ()):
            return
        del self._claims[claim.source][claim]
        self._held[claim.source] -= claim.amount
        self.total -= claim.amount
        if not self._claims[claim.source]:
            del self._claims[claim.source], self._held[claim.source]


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
    """One connection's share of something that its source also has a share of.

    A connection that keeps to an even split of its source's rate never waits for what its neighbours have spent.
    """

    def __init__(self, rate: float, source: str, sources: SourceBuckets, neighbours_max: int) -> None:
        self._own = TokenBucket(rate, 2 * rate)
        self._split = TokenBucket(sources.rate / neighbours_max, 5 * sources.rate / neighbours_max)
        self._source = source
        self._sources = sources

    def spend(self, amount: float, now: float) -> float:
        """The wait that this earns."""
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
        self._chores = SourceBuckets(_CHORES * limits.source_requests_per_s, _CHORES * limits.source_requests_per_s)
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
        return RateLimiter(
            self._limits.connection_requests_per_s, source, self._requests, self._limits.source_connections_max
        )

    def chore_rate(self, source: str) -> RateLimiter:
        """For small frames of any kind, which need not belong to a request."""
        return RateLimiter(
            _CHORES * self._limits.connection_requests_per_s, source, self._chores, self._limits.source_connections_max
        )
