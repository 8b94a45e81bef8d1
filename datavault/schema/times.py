"""Times as people write them. One with no zone is in UTC, so that a file gives the same samples on every machine."""

import contextlib
import datetime
import re

_DATES = ("%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_CLOCK = re.compile(r",? (\d\d?:.*)")
_EXAMPLE = "such as 2024-03-31T18:30:00Z"


def _readings(text: str, formats: tuple[str, ...]) -> set[datetime.datetime]:
    readings = set()
    for format in formats:
        with contextlib.suppress(ValueError):
            readings.add(datetime.datetime.strptime(text, format))
    return readings


def _parse(text: str) -> datetime.datetime:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    date, clock, *_ = (*_CLOCK.split(text[:100]), "0:00")
    dates, clocks = _readings(date, _DATES), _readings(clock, _CLOCKS)
    if len(dates) > 1:
        raise ValueError(f"the day or the month may come first; write dates year first, {_EXAMPLE}")
    if not dates or not clocks:
        raise ValueError(f"a timestamp is seconds since 1970, or a date {_EXAMPLE}")
    return datetime.datetime.combine(dates.pop(), clocks.pop().time())


def seconds_of(item: object) -> float:
    """Seconds since 1970. Raises ValueError with the reason."""
    if isinstance(item, int | float) and not isinstance(item, bool):
        return float(item)
    moment = _parse(str(item).strip())
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
