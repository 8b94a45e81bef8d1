"""The demo as a person sees it: a live panel on a terminal, and a line for each scored version elsewhere."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from peerloom.simnet.demo.show import Scene

_RELEASES_SHOWN = 12
_BAR_CELLS = 24


def _name(release: dict[str, Any]) -> str:
    return f"{release['model']} {release['release']}"


def _size(release: dict[str, Any]) -> str:
    added = release["added"]
    return f"{decimal(added['payload_bytes'])} {added['payload']}" if added else ""


def _copies(scene: Scene) -> str:
    held = [edge.get("vault", {}).get("shards", 0) for edge in scene.edges]
    return " + ".join(map(str, held)) + " on the edges" if held else "none"


def _panel(scene: Scene) -> Group:
    facts = Table.grid(padding=(0, 2))
    facts.add_row("samples recorded", f"{scene.samples:,}")
    facts.add_row("games that the players won", f"{scene.players_score:.0%}")
    facts.add_row("copies of sealed shards", _copies(scene))
    facts.add_row("games on the latest version", f"{scene.clients_on_latest} of {len(scene.clients)}")
    facts.add_row("dashboard", "")
    releases = Table("release", "version", "sent as", "wins on unseen maps", box=None, padding=(0, 2, 0, 0))
    for release in scene.releases[-_RELEASES_SHOWN:]:
        score = scene.scores.get(release["stable"])
        bar = "" if score is None else f"{score:4.0%} [green]{'█' * round(score * _BAR_CELLS)}"
        releases.add_row(_name(release), release["stable"][:12], _size(release), bar)
    return Group(
        Text(f"Peerloom demo, {scene.seconds:.0f} s: {scene.phase}\n", "bold"),
        facts,
        f"  {scene.dashboard}\n",
        releases,
    )


@contextlib.contextmanager
def watching(console: Console) -> Iterator[Callable[[Scene], None]]:
    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda scene: live.update(_panel(scene), refresh=True)
        return
    told: set[str] = set()

    def tell(scene: Scene) -> None:
        news = {scene.phase: scene.phase}
        if scene.dashboard:
            news["dashboard"] = f"dashboard: {scene.dashboard}"
        for release in scene.releases:
            if (version := release["stable"]) in scene.scores:
                news[version] = (
                    f"{_name(release)} ({_size(release)}) wins {scene.scores[version]:.0%}; "
                    f"{scene.samples:,} samples; shard copies {_copies(scene)}"
                )
        for key in [key for key in news if key not in told]:
            told.add(key)
            console.print(f"{scene.seconds:4.0f} s  {news[key]}", soft_wrap=True, highlight=False)

    yield tell
