"""A node's status as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from peerloom.node.http.dashboard.health import problems

# Each metric's name, its place in the status, and its help. A "*" in the place becomes the label named after it.
_METRICS = (
    ("tasks", "tasks", "Living trio tasks."),
    ("connections", "peer.connections", "Open connections."),
    ("sent_bytes_total", "peer.sent_bytes", "Bytes sent to peers."),
    ("received_bytes_total", "peer.received_bytes", "Bytes received from peers."),
    ("events_total", "counters.*event", "Acknowledgements, refusals and drops, by kind."),
    ("shards", "vault.shards", "Shards held."),
    ("shards_unsettled", "vault.unsettled", "Shards held here that are short of copies, or have yet to be moved."),
    ("shards_short", "vault.short", "Shards held here that have fewer copies than the target."),
    ("copies_fewest", "vault.copies_fewest", "The fewest copies that a shard held here has, up to the target."),
    ("copies_target", "vault.copies_target", "The copies that each shard should have."),
    ("copies_damaged", "vault.damaged", "Copies that are known to be damaged and not yet mended."),
    ("shards_awaited", "vault.shards_awaited", "Shards that wait on the edges until the studio's disk has room."),
    ("held_back_bytes", "vault.held_back_bytes", "Bytes that dataset versions keep past the retention policy."),
    ("archive_erasures_pending", "vault.archive_erasures_pending", "Erased shards that are still in the archive."),
    ("vault_used_bytes", "vault.used_bytes", "Disk that the vault takes."),
    ("vault_quota_bytes", "vault.quota_bytes", "Disk that the vault may take."),
    ("followers", "releases.followers", "Devices that follow releases through this edge."),
    ("release", "releases.models.*model.release", "The number of the newest release."),
    ("release", "models.*model.release", "The number of the newest release."),
    ("heartbeat_age_seconds", "releases.heartbeat_age_s", "Time since the studio's last heartbeat arrived."),
    ("outbox_shards", "device.outbox_shards", "Shards that wait to be acknowledged."),
    ("dataset_samples", "datasets.streams.*stream.samples", "Samples in the current dataset."),
    ("training_steps", "training.*model.steps", "Optimizer steps taken."),
    ("mean_return", "training.*model.reinforcement.return", "The mean return of the latest episodes."),
    ("lag_versions", "training.*model.reinforcement.lag_versions", "Releases that players' samples are behind."),
    ("clone_kl", "training.*model.reinforcement.clone_kl", "Nats between a policy and the model that it began as."),
    ("buffered_samples", "training.*model.buffers.held", "Samples in the training buffers."),
)


def _found(value: Any, path: list[str], labels: dict[str, str]) -> Iterator[tuple[dict[str, str], float]]:
    if not path:
        if isinstance(value, int | float):
            yield labels, value
    elif isinstance(value, Mapping):
        if path[0].startswith("*"):
            for key, inner in value.items():
                yield from _found(inner, path[1:], labels | {path[0][1:]: key})
        else:
            yield from _found(value.get(path[0]), path[1:], labels)


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        ready = not any(problem.serious for problem in problems(status))
        yield GaugeMetricFamily("peerloom_ready", "1 if the node can do its job.", ready)
        members = GaugeMetricFamily("peerloom_member_connected", "1 for a member that is connected.", labels=["member"])
        for member in status["peer"]["members"]:
            members.add_metric([member["name"]], member["connected"])
        yield members
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for name, place, text in _METRICS:
            if name not in families and (found := list(_found(status, place.split("."), {}))):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(f"peerloom_{name}", text, labels=list(found[0][0]))
                for labels, value in found:
                    families[name].add_metric(list(labels.values()), value)
        yield from families.values()


def metrics_registry(status: Callable[[], dict[str, Any]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(status))
    return registry
