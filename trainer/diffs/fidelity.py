"""The gate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fidelity:
    kl_max: float = 0.002
    rms_max: float = 0.01
