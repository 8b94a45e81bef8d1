"""A node's access to the outside world. simnet subclasses Seams to run the same code in virtual time.

Code that runs in a daemon takes wall time, randomness, threads, disk and transport from here and nowhere else.
Intervals use trio's clock.
"""

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from peerloom.netflow.base.disk import Disk

T = TypeVar("T")

HpkeSender = Callable[[bytes, Any, bytes], bytes]  # Encrypts a plaintext to an X25519PublicKey, with HPKE's `info`.


class Seams:
    def __init__(self) -> None:
        self.rng: random.Random = random.SystemRandom()  # Cryptographically secure.
        self.hpke_sender: HpkeSender | None = None  # None is `cryptography`'s, which draws its own randomness.
        self.disk = Disk()
        self.transport: Any = None  # None is TCP.

    def now(self) -> float:
        """Seconds since 1970 by this machine's clock, which may be wrong."""
        return time.time()

    def proxy_for(self, host: str, port: int) -> str | None:
        """The URL of the HTTP proxy for this host, by HTTPS_PROXY and NO_PROXY, or else by the system's settings."""
        if self.transport is not None:
            return None  # The machine's proxy is no part of a simulated network.
        from urllib.request import getproxies, proxy_bypass

        url = getproxies().get("https")
        return None if not url or proxy_bypass(f"{host}:{port}") else url

    async def offload(self, work: Callable[..., T], *arguments: object) -> T:
        """Run blocking work off the event loop."""
        return await trio.to_thread.run_sync(work, *arguments)
