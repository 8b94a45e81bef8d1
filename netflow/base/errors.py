"""The root of Peerloom's errors, and the families that every layer shares.

An error says whose fault it is. Its message is written for the user, and names the cause.
"""


class PeerloomError(Exception):
    """Anything that Peerloom raises on purpose."""


class UsageError(PeerloomError):
    """The caller's input, file or setting is wrong."""


class MalformedError(PeerloomError):
    """Bytes do not follow their format, exceed its limits, or differ from their hash."""


class UntrustedError(PeerloomError):
    """A well-formed message lacks the right signature, or is for another network or purpose."""


class UnreachableError(PeerloomError):
    """A peer could not be reached, went away or missed a deadline. Trying again may work."""


class RefusedError(PeerloomError):
    """A peer understood a request and declined it.

    `reason` is a short word for programs, such as "full", "busy" or "missing".
    """

    def __init__(self, reason: str, detail: str = "", retry_after_s: float = 0.0) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail
        self.retry_after_s = retry_after_s


def first_cause(error: BaseException) -> BaseException:
    """The error itself, out of the groups in which nurseries wrap it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
