"""The one way that a task is told to look again."""

import math

import trio


class Signal:
    """An event that can fire again and again, and loses no firing.

    A loop that alone waits for it calls `wait`. Where several tasks do, each takes `next` before it looks at the
    state, and then waits for that.
    """

    def __init__(self) -> None:
        self.next = self._unheard = trio.Event()

    def fire(self) -> None:
        fired, self.next = self.next, trio.Event()
        fired.set()

    async def wait(self, timeout_s: float = math.inf) -> None:
        """Until it fires or the time is up. A firing since the last `wait` returned counts."""
        with trio.move_on_after(timeout_s):
            await self._unheard.wait()
        self._unheard = self.next
