"""What is wrong with a node, read from its status. The health check, the dashboard and `doctor` all ask here."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Problem(NamedTuple):
    text: str
    serious: bool = False  # The node cannot do its job, so `/readyz` fails.


def problems(status: Mapping[str, Any]) -> list[Problem]:
    return [*_of_peers(status), *_of_vault(status.get("vault", {})), *_of_models(status)]


def _of_peers(status: Mapping[str, Any]) -> Iterator[Problem]:
    if status.get("admitted") is False:
        yield Problem("The studio has revoked this edge. Stop it, or ask for a new invite.", serious=True)
    edges = [member for member in status["peer"]["members"] if member["role"] == "edge"]
    down = [edge["name"] for edge in edges if edge["down_for_s"]]
    if status["role"] == "trainer" and not edges:
        yield Problem("The network has no edge. Admit one with `peerloom network invite`.", serious=True)
    elif edges and len(down) == len(edges):
        yield Problem("No edge can be reached. Run `peerloom doctor`.", serious=True)
    elif down:
        yield Problem(f"These edges cannot be reached: {', '.join(down)}.")


def _of_vault(vault: Mapping[str, Any]) -> Iterator[Problem]:
    if vault.get("full"):
        yield Problem("The vault is full and refuses new shards. Raise quota_gb, free disk or archive.", serious=True)
    if vault.get("leaving"):
        yield Problem("This edge is handing its shards over.", serious=True)
    if vault.get("damaged"):
        yield Problem(f"{vault['damaged']:,} copies are damaged. Run `peerloom vault check`.")


def _of_models(status: Mapping[str, Any]) -> Iterator[Problem]:
    for name, training in status.get("training", {}).items():
        if training.get("error"):
            yield Problem(f"Model {name} is not learning: {training['error']}")
    if status.get("project_file", "").startswith("not adopted"):
        yield Problem(f"The project file was {status['project_file']}")
    for releases in (status.get("releases", {}), status.get("device", {}).get("releases", {})):
        if releases.get("stale") and releases["models"]:
            yield Problem(f"Releases may be stale: {releases['stale_reason']}.")
            break
