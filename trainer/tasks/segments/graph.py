"""An episode's summary, and the graph that gives its segment. Training gets its summaries from the same operators."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from peerloom.datavault.schema import Field
from peerloom.node.models import Session, Version
from peerloom.trainer.data.examples import Array
from peerloom.trainer.export.building import GraphBuilder, GraphValue

DEVIATIONS_MAX = 4.0  # A summary is clipped here, so that no outlier gets a segment to itself.


def _summary(graph: GraphBuilder, fields: Sequence[Field]) -> tuple[GraphValue, GraphValue]:
    """The values that `summary_names` lists, and the number of samples."""
    inputs = [graph.input(field.name, field.dtype, (-1, *field.shape)) for field in fields]
    parts = []
    for field, values in zip(fields, inputs, strict=True):
        count = graph.Max(graph.Shape(values, start=1, end=2), 1).cast()
        if field.classes:
            values = graph.Equal(values.cast("int32").unsqueeze(-1), np.arange(field.classes, dtype=np.int32))
        numbers = graph.Clip(values.cast(), -1e15, 1e15)
        parts.append(mean := numbers.sum(1, keep=True) / count)
        if not field.classes and field.dtype != "bool":
            parts.append(graph.Sqrt(((numbers - mean) * (numbers - mean)).sum(1) / count))
    return graph.Concat(*map(graph.Flatten, parts), axis=1), graph.Shape(inputs[0], start=1, end=2)


def summary_names(fields: Sequence[Field]) -> list[tuple[str, str]]:
    """Each value's field and name, as in ("move", "share of move = 4")."""
    names = []
    for field in fields:
        places = [field.name + "".join(f"[{at}]" for at in place) for place in np.ndindex(field.shape)]
        if field.classes:
            own = [f"share of {place} = {value}" for place, value in itertools.product(places, range(field.classes))]
        elif field.dtype == "bool":
            own = [f"share of {place}" for place in places]
        else:
            own = [f"{kind} of {place}" for kind in ("mean", "spread") for place in places]
        names += [(field.name, name) for name in own]
    return names


def summary_session(fields: Sequence[Field]) -> Session:
    graph = GraphBuilder()
    return Session(graph.version(summary=_summary(graph, fields)[0]))


def answer_each(session: Session, output: str, episodes: Iterable[Array]) -> Array:
    """One output for each episode's rows."""
    names = [port.name for port in session.signature.inputs]
    return np.concatenate([session.run_batch({name: rows[name][None] for name in names})[output] for rows in episodes])


def segment_version(fields: Sequence[Field], solution: Mapping[str, Array]) -> Version:
    """With no samples, the answer is the largest segment, and the confidence its size."""
    graph = GraphBuilder()
    tables = {name: graph.tensor(name, array) for name, array in solution.items()}
    summary, count = _summary(graph, fields)
    standardized = graph.Clip((summary - tables["mean"]) / tables["scale"], -DEVIATIONS_MAX, DEVIATIONS_MAX)
    logits = graph.MatMul(standardized, tables["directions"]) + tables["offsets"]
    chances = graph.Where(count > 0, graph.Softmax(logits), tables["shares"])
    segment = graph.Gather(tables["ids"], graph.ArgMax(chances, axis=1, keepdims=0))
    return graph.version(segment=segment, confidence=graph.ReduceMax(chances, axes=[1], keepdims=0))
