"""What must hold, each in a checker of its own. Each says in its docstring what it leaves unverified."""

from peerloom.simnet.invariants.base import Invariant
from peerloom.simnet.invariants.limits import Bounded, NoCrash
from peerloom.simnet.invariants.releases import Converged, OnlySigned
from peerloom.simnet.invariants.samples import Erased, ExactlyOnce
from peerloom.simnet.invariants.storage import EnoughCopies, NoPlaintext

INVARIANTS: tuple[type[Invariant], ...] = (
    NoCrash,
    Bounded,
    OnlySigned,
    Converged,
    ExactlyOnce,
    Erased,
    EnoughCopies,
    NoPlaintext,
)

__all__ = ["INVARIANTS", "Invariant"]
