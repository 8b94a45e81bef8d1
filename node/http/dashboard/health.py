"""What is wrong with a node, read from its status. The health check, the dashboard and `doctor` all ask here."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_NAMES_MAX = 6
_NEARLY_FULL = 0.9  # Of an edge's quota. It counts as full only once it has refused a shard.
_MIRROR_FULL = (
    "The studio's disk is down to its reserve, so new shards wait on the edges. "
    "Free some disk, or run `peerloom data archive URL` or `peerloom data retire --older-than DAYS`."
)
# What to say when a key of the vault's status is set.
_VAULT_WARNINGS = {
    "damaged": "{damaged:,} copies are damaged. Run `peerloom vault check`.",
    "retention_error": "Retention cannot be applied: {retention_error}",
    "archive_erasures_pending": "{archive_erasures_pending:,} erased shards are still in the archive.",
    "held_back_shards": (
        "Dataset versions keep {held_back_shards:,} shards ({held_back_bytes:,} bytes) past keep_days or keep_gb. "
        "`peerloom data archive URL` takes them off the edges."
    ),
    "retired_elsewhere": (
        "Another copy of this home retired {retired_elsewhere:,} shards that are still here. "
        "If that was you, run `peerloom data retire --retired-elsewhere`."
    ),
    "records_unreadable": (
        "{records_unreadable:,} records are sealed to a data key that is not here, so retention deletes nothing."
    ),
}


class HealthProblem(NamedTuple):
    text: str
    serious: bool = False  # The node cannot do its job, so `/readyz` fails.


def problems(status: Mapping[str, Any]) -> list[HealthProblem]:
    if status.get("superseded"):
        return [HealthProblem(status["superseded"], serious=True)]  # It has stopped, so nothing else is worth saying.
    return [*_of_peers(status), *_of_vault(status.get("name"), status.get("vault", {})), *_of_models(status)]


def edge_problems(summaries: Mapping[str, Mapping[str, Any]]) -> list[HealthProblem]:
    """What is wrong at other edges, by their own summaries, the worst first. Edges that say the same share a line."""
    edges = defaultdict(list)
    for name, summary in summaries.items():
        for problem in _of_vault(name, summary):
            edges[problem].append(name)
    return [
        HealthProblem(f"At {_some(names)}: {text.replace('vault check`', 'vault check --home DIR` there')}", serious)
        for (text, serious), names in sorted(edges.items(), key=lambda each: (not each[0].serious, -len(each[1])))
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_MAX
    return ", ".join(names[:_NAMES_MAX]) + (f" and {more:,} more" if more > 0 else "")


def _of_peers(status: Mapping[str, Any]) -> Iterator[HealthProblem]:
    if status.get("admitted") is False:
        yield HealthProblem("The studio has revoked this edge. Stop it, or ask for a new invite.", serious=True)
    edges = [member for member in status["peer"]["members"] if member["role"] == "edge"]
    down = [edge["name"] for edge in edges if edge["down_for_s"]]
    if status["role"] == "trainer" and not edges:
        advice = "Admit one with `peerloom network invite NAME --address HOST:PORT`."
        yield HealthProblem(f"The network has no edge. {advice}", serious=True)
    elif edges and len(down) == len(edges):
        yield HealthProblem("No edge can be reached. Run `peerloom doctor`.", serious=True)
    elif down:
        yield HealthProblem(f"These edges cannot be reached: {_some(down)}.")


def _of_vault(name: str | None, vault: Mapping[str, Any]) -> Iterator[HealthProblem]:
    """`vault` is that part of the status of the node `name`, or the summary that an edge gives of it."""
    for edge in vault.get("cloned", ()):
        text = f"Two daemons run as the edge {edge}. Stop the copy, and give its machine an invite of its own."
        yield HealthProblem(text, serious=edge == name)
    if short := vault.get("short"):
        yield HealthProblem(
            f"Shards with fewer than {vault['copies_target']} copies: {short:,}. "
            f"The fewest is {vault['copies_fewest']}. "
            "Start the edges that are down, replace those that are gone, or give full ones more room."
        )
    if vault.get("full") and "shards_awaited" in vault:
        yield HealthProblem(_MIRROR_FULL, serious=True)
    elif vault.get("full"):
        yield HealthProblem(
            "The vault is full and refuses new shards. Raise quota_gb, free disk or archive.", serious=True
        )
    elif vault.get("quota_bytes") and vault["used_bytes"] >= _NEARLY_FULL * vault["quota_bytes"]:
        yield HealthProblem("The vault is full or nearly so. Raise quota_gb, or archive.")
    if vault.get("leaving"):
        yield HealthProblem("This edge is handing its shards over.", serious=True)
    yield from (HealthProblem(text.format_map(vault)) for key, text in _VAULT_WARNINGS.items() if vault.get(key))


def _of_models(status: Mapping[str, Any]) -> Iterator[HealthProblem]:
    for name, training in status.get("training", {}).items():
        if training.get("error"):
            yield HealthProblem(f"Model {name} is not learning: {training['error']}")
    for model in status.get("models", {}).values():
        yield from map(HealthProblem, model.get("problems", ()))
    if status.get("project_file", "").startswith("not adopted"):
        yield HealthProblem(f"The project file was {status['project_file']}")
    for releases in (status.get("releases", {}), status.get("device", {}).get("releases", {})):
        if releases.get("stale") and releases["models"]:
            yield HealthProblem(f"Releases may be stale: {releases['stale_reason']}.")
            break
