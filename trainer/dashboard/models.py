"""What the dashboard shows of models: their versions, drift and segments, and experiments."""

from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.netflow.home import Home
from peerloom.node.http.dashboard.web import api_route, parameters, reading_route
from peerloom.node.releases.model_spec import models_of
from peerloom.trainer.data.drift import measure_drift
from peerloom.trainer.registry.reports import describe_versions
from peerloom.trainer.role import Trainer

VERSIONS_ON_PAGE = 20
_LOG_ENTRIES = 8
_SEGMENT_PERIOD_DAYS = 7


class _Model(Message):
    name: Label
    page: Count = 0
    a: Label = ""  # The two versions that stand side by side, as starts of hashes.
    b: Label = ""


class _Experiments(Message):
    stopped: bool = False


class _Models:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._studio, self._registry = trainer, trainer.studio, trainer.registry
        self._described: dict[str, tuple[object, list[dict[str, Any]]]] = {}  # With the log's newest entry then.

    async def listing(self, request: Request) -> object:
        """Each model's stable version, with the one that it replaced."""
        names = dict.fromkeys([*models_of(self._studio.trust_store.current), *self._registry.status()])
        return await self._studio.seams.offload(lambda: [self._summary(name) for name in names])

    async def one(self, request: Request) -> object:
        asked, home = parameters(request, _Model), Home(self._studio.home)
        spec = models_of(self._studio.trust_store.current).get(asked.name)
        state, training = self._registry.status().get(asked.name), self._trainer.scheduler.status().get(asked.name)
        if spec is None and state is None:
            raise UsageError(f"there is no model {asked.name!r}")
        history = await self._studio.seams.offload(self._history, asked) if state else {}
        document = {"task": spec and spec.task, "stream": spec and spec.stream, "state": state, "training": training}
        return home.complete_commands(document | history)

    def drift(self, asked: _Model) -> object:
        spec = models_of(self._studio.trust_store.current).get(asked.name)
        self._studio.catalog.refresh()
        return measure_drift(self._studio.catalog, asked.name, spec) if spec and spec.stream else None

    def segments(self, asked: _Model) -> object:
        from peerloom.trainer.training.segments import stable_segments  # Loads torch.

        return stable_segments(self._studio, asked.name, _SEGMENT_PERIOD_DAYS)

    def experiments(self, asked: _Experiments) -> object:
        self._studio.catalog.refresh()
        monitor, home = self._registry.experiments, Home(self._studio.home)
        reports = [each for each in monitor.reports(stopped=asked.stopped) if bool(each["stopped"]) == asked.stopped]
        for report in reports:
            keep = " --keep winner" if report["winner"] else ""
            report["stop_command"] = home.complete_commands(f"`peerloom experiment stop {report['name']}{keep}`")
        return {"experiments": reports, "values": monitor.values()}

    def _versions(self, name: str) -> list[dict[str, Any]]:
        if name not in self._registry.models():
            return []
        newest = self._registry.log(name, limit=1)
        if name not in self._described or self._described[name][0] != newest:
            self._described[name] = newest, describe_versions(self._registry.log(name))
        return self._described[name][1]

    def _summary(self, name: str) -> dict[str, Any]:
        versions = {each["version"]: each for each in self._versions(name)}
        stable = next((each for each in versions.values() if each["standing"] == "stable"), None)
        parent = stable and versions.get(stable["parent"])
        return {"name": name, "versions": len(versions), "stable": stable, "parent": parent}

    def _history(self, asked: _Model) -> dict[str, Any]:
        versions, start = self._versions(asked.name), asked.page * VERSIONS_ON_PAGE

        def find(prefix: str | None) -> dict[str, Any] | None:
            return next((each for each in versions if prefix and each["version"].startswith(prefix)), None)

        b = find(asked.b) or next(iter(versions), None)
        no_rollback = None
        try:
            self._registry.preview(asked.name, "rollback", None)
        except UsageError as error:
            no_rollback = str(error)
        return {
            "log": self._registry.log(asked.name, limit=_LOG_ENTRIES),
            "versions": versions[start : start + VERSIONS_ON_PAGE],
            "pages": -(-len(versions) // VERSIONS_ON_PAGE),
            "scores": [{"version": each["version"][:12], "scores": each["scores"]} for each in versions],
            "compared": [find(asked.a) or (b and find(b["parent"])) or next(iter(versions[1:]), None), b],
            "no_rollback": no_rollback,
        }


def model_routes(trainer: Trainer) -> list[Route]:
    models, offload = _Models(trainer), trainer.studio.seams.offload
    return [
        api_route("/models", models.listing),
        api_route("/model", models.one),
        reading_route("/model/drift", _Model, models.drift, offload),
        reading_route("/model/segments", _Model, models.segments, offload),
        reading_route("/experiments", _Experiments, models.experiments, offload),
    ]
