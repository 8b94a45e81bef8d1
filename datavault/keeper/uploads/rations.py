"""How much an anonymous caller may send. Budgets live in memory only, and know nothing of what was sent."""

from collections import OrderedDict

from peerloom.datavault.exchange.methods import Put
from peerloom.datavault.exchange.tickets import verify_ticket
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store.blob import Kind
from peerloom.netflow.charter import Trust
from peerloom.netflow.errors import MalformedError, RefusedError, UntrustedError
from peerloom.netflow.rationing import TokenBucket

BUDGETS_MAX = 50_000  # The longest unused is forgotten, and by then it has refilled.
_BURST_S = 16.0
_SHARD_COST_BYTES = 4096  # Besides its size, for the sync and the index.
_TOKENS_PER_S = 20.0
_TOKENS_BURST = 20_000  # A shard a minute for over 300 hours of play.


class Rations:
    def __init__(self) -> None:
        self._budgets: OrderedDict[tuple[Kind, str | bytes], TokenBucket] = OrderedDict()

    def charge(self, source: str, put: Put, trust: Trust, wall_time: float, now: float) -> None:
        """Raises RefusedError with the reason "ticket" or "busy". An erasure never needs a ticket."""
        if put.kind == Kind.TOKEN:
            self._spend((put.kind, source), len(put.blobs), _TOKENS_PER_S, _TOKENS_BURST, now)
            return
        policy = policy_of(trust)
        payer: str | bytes = source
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
        self._spend((put.kind, payer), cost, rate, rate * _BURST_S, now)

    def _spend(self, payer: tuple[Kind, str | bytes], cost: float, rate: float, burst: float, now: float) -> None:
        budget = self._budgets.pop(payer, None)
        if budget is None or budget.rate != rate:
            budget = TokenBucket(rate, burst, now)
        self._budgets[payer] = budget
        if len(self._budgets) > BUDGETS_MAX:
            self._budgets.popitem(last=False)
        if not budget.take(cost, now):
            raise RefusedError("busy", "this address or ticket has used its ration", budget.wait_s(cost, now))
