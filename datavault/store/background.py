"""How an edge's vault and the studio's run their background tasks."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.tasks import repeat

_RETRY_S = 5.0

logger = logging.getLogger(__name__)


async def keep_running(step: Callable[[], Awaitable[None]], counters: Counter[str]) -> None:
    """Run `step` for ever, counting and logging its failures. It does its own waiting."""

    def report(error: Exception) -> None:
        local = isinstance(error, StorageError)
        counters["vault_disk_errors" if local else "vault_retries"] += 1
        logger.log(logging.WARNING if local else logging.INFO, "%s; trying again", error)

    await repeat(step, _RETRY_S, on_error=report)
