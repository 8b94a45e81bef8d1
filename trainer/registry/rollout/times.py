"""Times as people type and read them. One with no zone is in UTC, so a command means the same on every machine."""

import re
import time
from datetime import UTC, datetime

from peerloom.netflow.base.errors import UsageError

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_of(moment: datetime | str | float) -> float:
    """Seconds since 1970, from those, a datetime, an ISO 8601 time, or an offset from now such as "+2h"."""
    if isinstance(moment, str):
        text = moment.strip()
        if offset := re.fullmatch(r"([+-][0-9]{1,9}(?:\.[0-9]+)?) *([smhd])", text.lower()):
            return time.time() + float(offset[1]) * _UNIT_S[offset[2]]
        if re.fullmatch(r"[0-9]{9,11}(\.[0-9]+)?", text):
            return float(text)
        try:
            moment = datetime.fromisoformat(re.sub(r" *UTC$", "Z", text.upper()))
        except ValueError:
            raise UsageError(f"{text[:80]!r} is not a time; write 2030-06-01T18:00:00Z, or +90s, +2h or +3d") from None
    if isinstance(moment, datetime):
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return float(moment)


def time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
