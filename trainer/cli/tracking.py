"""Logs a run of `model try` to MLflow: its settings, its scores and its training curve, and no samples or weights."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.extras import require
from peerloom.node.releases.model_spec import ModelSpec


@contextlib.contextmanager
def tracked_run(
    uri: str | None, name: str, spec: ModelSpec, overrides: Mapping[str, Any]
) -> Iterator[Callable[[dict[str, Any]], str | None]]:
    """Gives the function that logs the result and returns the run's id. A store that fails does so before training."""
    if uri is None:
        yield lambda result: None
        return
    require("mlflow")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # It is read as MLflow loads.
    import mlflow

    def track(result: dict[str, Any]) -> str:
        for point in result["curve"]:
            mlflow.log_metrics({"curve.loss": point["loss"], "curve.score": point["score"]}, step=point["steps"])
        live = result["live"]["scores"] if result["live"] else {}
        figures = {"score": result["score"], "steps": result["steps"]}
        for prefix, intervals in (("", result["scores"]), ("live.", live), ("difference.", result["difference"])):
            figures |= {prefix + measure: interval["mean"] for measure, interval in intervals.items()}
        mlflow.log_metrics(figures)
        return str(run.info.run_id)

    try:
        mlflow.set_tracking_uri(uri)
        if not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & os.environ.keys():
            mlflow.set_experiment(name)
        run = mlflow.start_run(run_name=" ".join(f"{key}={value}" for key, value in overrides.items()) or "unchanged")
    except Exception as error:  # Each kind of store has errors of its own.
        raise UsageError(f"MLflow cannot use that tracking store: {error}") from error
    with run:
        mlflow.log_params(dict(_flattened(msgspec.to_builtins(spec))))
        yield track


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
