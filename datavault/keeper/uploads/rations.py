"""How much an anonymous caller may send. Budgets live in memory only, and know nothing of what was sent.

Beside its ration, an address has a reserve for callers that have asked for little. So a client that floods uses up
the ration, and its neighbours still get through.
"""

from collections import OrderedDict

from peerloom.datavault.exchange.methods import Put
from peerloom.datavault.exchange.tickets import verify_ticket
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store.blob import Kind
from peerloom.netflow.charter import Trust
from peerloom.netflow.errors import MalformedError, RefusedError, UntrustedError
from peerloom.netflow.methods import Caller
from peerloom.netflow.rationing import TokenBucket

BUDGETS_MAX = 50_000  # The longest unused is forgotten, and by then it has refilled.
_BURST_S = 16.0
_RESERVE = 1 / 4  # Of the ration.
_MODEST = 1 / 16  # A caller that asks for less of the ration than this may use the reserve.
_SHARD_COST_BYTES = 4096  # Besides its size, for the sync and the index.
_TOKENS_PER_S = 20.0
_TOKENS_BURST = 20_000  # A shard a minute for over 300 hours of play.


class Rations:
    def __init__(self) -> None:
        self._budgets: OrderedDict[tuple[object, ...], TokenBucket] = OrderedDict()

    def charge(self, caller: Caller, put: Put, trust: Trust, wall_time: float, now: float) -> None:
        """Raises RefusedError with the reason "ticket" or "busy". An erasure never needs a ticket."""
        if put.kind == Kind.TOKEN:
            self._spend((put.kind, caller.source), caller, len(put.blobs), _TOKENS_PER_S, _TOKENS_BURST, now)
            return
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

        ration, modest = budget(1), budget(_MODEST, caller.key).take(cost, now)
        if not ration.take(cost, now) and not (modest and budget(_RESERVE, "reserve").take(cost, now)):
            raise RefusedError("busy", "this address or ticket has used its ration", ration.wait_s(cost, now))
