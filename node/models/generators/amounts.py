"""A judge's numbers as phrases, such as "path about 30". All that works with phrases then works with numbers."""

import math

ABOUT = " about "
TOLERANCE = 0.1  # A level has "about" a round number if its own is within this share of it.
_ROUND = (10, 12, 14, 16, 18, 20, 22, 25, 28, 30, 35, 40, 45, 50, 55, 60, 70, 80, 90, 100)
_SMALLEST = 0.01  # Anything nearer to zero is zero, since each power of ten takes 19 phrases.


def amount_phrase(name: str, value: float) -> str:
    """The phrase with the nearest round number. Whole numbers up to ten are exact."""
    if abs(value) < _SMALLEST:
        return f"{name}{ABOUT}0"
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 1)
    nearest = min(_ROUND, key=lambda each: abs(math.log(abs(value) / unit / each)))
    return f"{name}{ABOUT}{math.copysign(nearest * unit, value):g}"


def is_about(value: float, wanted: float) -> bool:
    return abs(value - wanted) <= TOLERANCE * abs(wanted) * (1 + 1e-9)
