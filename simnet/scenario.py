"""A scenario: the size of a network, what its players and its studio do, and what goes wrong."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from peerloom.datavault.settings import convert, read_toml, suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message

BUILT_IN = Path(__file__).with_name("scenarios")
DEFAULT_PROJECT = Path(__file__).with_name("peerloom.toml")

Seconds = Annotated[float, Meta(ge=0, le=10**6)]
Interval = Annotated[float, Meta(ge=0.1, le=10**6)]
Rate = Annotated[float, Meta(ge=0.001, le=10**6)]
FaultKind = Literal[
    "latency", "jitter", "bandwidth", "stall", "reset", "partition", "one_way_partition",
    "stop", "kill", "power_cut", "wipe", "restore", "clone", "full_disk", "bit_rot", "clock",
    "join", "forget", "archive",
    "wrong_bytes", "discard", "replay", "forge", "withhold", "flood", "malformed",
]  # fmt: skip


class Fault(Message):
    kind: FaultKind
    on: str | tuple[str, ...] = "edges"  # Names, or the groups "edges", "games" and "all".
    count: Annotated[int, Meta(ge=1)] = 1  # How many of those it strikes, drawn anew each time.
    at_s: Seconds = 0.0
    for_s: Seconds = 20.0
    every_s: Interval | None = None  # Strike again and again, this far apart on average, each time for up to `for_s`.
    amount: Annotated[float, Meta(gt=0, le=10**9)] | None = None  # Its meaning depends on the kind.


class Scenario(Message):
    project: str | None = None  # A project file, relative to the scenario file.
    edges: Annotated[int, Meta(ge=1, le=100)] = 3
    games: Annotated[int, Meta(ge=0, le=5000)] = 4
    games_per_address: Annotated[int, Meta(ge=1)] = 2  # Games are behind NAT.
    round_trip_ms: Annotated[float, Meta(ge=0, le=10**4)] = 50.0
    edge_mbit: Rate = 100.0  # The studio's too.
    game_mbit: Rate = 20.0
    seconds: Seconds = 60.0  # How long the faults and the made-up play last.
    settle_s: Seconds = 900.0  # How long the network then has to put itself right.
    episode_every_s: Interval | None = 10.0  # For each game, on average.
    episode_samples: Annotated[int, Meta(ge=0, le=10**5)] = 10
    release_every_s: Interval | None = 20.0
    diff_bytes: Annotated[int, Meta(ge=1, le=10**8)] = 2000
    train: bool = False  # Run the real training too. Such a run cannot be repeated byte for byte.
    faults: Annotated[tuple[Fault, ...], Meta(max_length=1000)] = ()

    @property
    def project_file(self) -> Path:
        return Path(self.project) if self.project else DEFAULT_PROJECT


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_scenario(name: str | Path) -> Scenario:
    """A built-in scenario, or a file."""
    path = BUILT_IN / f"{name}.toml" if name in built_in_names() else Path(name)
    if not path.exists():
        raise UsageError(f"{str(name)!r} is neither a file nor a built-in scenario; {suggest(name, built_in_names())}")
    table = read_toml(path)
    try:
        scenario = convert(table, Scenario, "")
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return replace(scenario, project=str(path.parent / scenario.project)) if scenario.project else scenario
