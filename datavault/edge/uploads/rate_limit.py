"""How much an anonymous caller may send. Budgets live in memory only, and know nothing of what was sent.

Besides its allowance, an address has a reserve for callers that have asked for little. So a client that floods uses up
the allowance, and other players behind the same address still get through.
"""

from collections import OrderedDict

from peerloom.datavault.exchange.methods import Put
from peerloom.datavault.exchange.tickets import verify_ticket
from peerloom.datavault.policy import policy_of
from peerloom.netflow.base.errors import MalformedError, RefusedError, UntrustedError
from peerloom.netflow.base.rate_limits import TokenBucket
from peerloom.netflow.charter import Trust
from peerloom.netflow.methods import Caller

BUDGETS_MAX = 50_000  # The longest unused is forgotten, and by then it has refilled.
_BURST_S = 16.0
_RESERVE = 1 / 4  # Of the allowance.
_LIGHT_USE = 1 / 16  # A caller that asks for less of the allowance than this may use the reserve.
_SHARD_COST_BYTES = 4096  # Besides its size, for the sync and the index.
_CLAIMS_PER_S = 20.0  # Tokens that match no shard. Edges must keep them, and anyone can make them up.
_CLAIMS_BURST = 20_000
_TAGS_PER_S = 10_000.0  # Tags that are looked up, for a query or a token. This only bounds an edge's CPU time.
_TAGS_BURST = 200_000


class UploadRateLimiter:
    def __init__(self) -> None:
        self._budgets: OrderedDict[tuple[object, ...], TokenBucket] = OrderedDict()

    def charge(self, caller: Caller, put: Put, trust: Trust, wall_time: float, now: float) -> None:
        """Charge an upload of shards to its ticket or address. Raises RefusedError, with "ticket" or "busy"."""
        policy = policy_of(trust)
        payer: str | bytes = caller.source
        try:
            if put.ticket:
                payer = verify_ticket(put.ticket, trust, wall_time).id
            elif policy.require_tickets:
                raise UntrustedError("this network takes uploads only with a ticket from the studio")
        except (MalformedError, UntrustedError) as error:
            if policy.require_tickets:
                raise RefusedError("ticket", str(error)) from error
        rate = policy.upload_mb_per_s * 1e6
        cost = sum(len(blob) + _SHARD_COST_BYTES for blob in put.blobs)
        self._spend((put.kind, payer), caller, cost, rate, rate * _BURST_S, now)

    def charge_tags(self, caller: Caller, purpose: str, count: int, now: float) -> None:
        """Queries and tokens need no ticket. Each has its own budget, so a long erasure does not hold up sealing."""
        self._spend((purpose, caller.source), caller, count, _TAGS_PER_S, _TAGS_BURST, now)

    def charge_claims(self, caller: Caller, count: int, now: float) -> None:
        self._spend(("claims", caller.source), caller, count, _CLAIMS_PER_S, _CLAIMS_BURST, now)

    def _spend(
        self, payer: tuple[object, ...], caller: Caller, cost: float, rate: float, burst: float, now: float
    ) -> None:
        def budget(share: float, *part: object) -> TokenBucket:
            bucket = self._budgets.pop((*payer, *part), None)
            if bucket is None or bucket.rate != rate * share:
                bucket = TokenBucket(rate * share, burst * share, now)
            self._budgets[*payer, *part] = bucket
            if len(self._budgets) > BUDGETS_MAX:
                self._budgets.popitem(last=False)
            return bucket

        allowance, is_light = budget(1), budget(_LIGHT_USE, caller.key).take(cost, now)
        if not allowance.take(cost, now) and not (is_light and budget(_RESERVE, "reserve").take(cost, now)):
            raise RefusedError("busy", "this address or ticket has used its ration", allowance.wait_s(cost, now))
