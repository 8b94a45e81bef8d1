"""An experiment as a person asks for it, and the checks that make a release's `Experiment` of it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from peerloom.datavault.schema import Schema
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.node.models.values import kind_of
from peerloom.node.releases.experiment import (
    ARMS_MAX,
    GUARDRAILS_MAX,
    VALUE_BYTES_MAX,
    Arm,
    Experiment,
    OutcomeMetric,
)


@dataclass(frozen=True)
class ExperimentDesign:
    """Give `versions` or `values`, with the control first."""

    metric: OutcomeMetric
    versions: Sequence[str] = ()  # Starts of hashes, or "stable".
    values: Sequence[Any] = ()  # None is the game's own default.
    guardrails: Sequence[OutcomeMetric] = ()
    percents: Sequence[float] = ()  # Of all devices, for each arm. By default, all take part, in equal groups.
    stream: str | None = None
    alpha: float = 0.05
    effect: float | None = None

    def experiment(self, choices: Sequence[str], schema: Schema, usual_stream: str, seams: Seams) -> Experiment:
        """`choices` are the arms' versions or values, as a release states them."""
        if not 2 <= len(choices) <= ARMS_MAX:
            raise UsageError(f"an experiment has 2 to {ARMS_MAX} arms, of which the first is the control")
        percents = self.percents or [100 / len(choices)] * len(choices)
        if len(percents) != len(choices) or not (all(each >= 0.01 for each in percents) and sum(percents) < 100 + 1e-9):
            raise UsageError(
                f"give a percentage for each of the {len(choices)} arms, from 0.01 up and together 100 at most"
            )
        names = [metric.name for metric in (self.metric, *self.guardrails)]
        if len(set(names)) < len(names) or len(self.guardrails) > GUARDRAILS_MAX:
            raise UsageError(f"name each metric once, and at most {GUARDRAILS_MAX} guardrails")
        stream = self.stream or _stream_with(self.metric.name, schema, usual_stream)
        outcomes = schema.stream(stream).outcome
        numbers = [field.name for field in outcomes if not (field.is_text or field.shape or field.max_items)]
        for name in names:
            if name not in numbers:
                hint = suggest(name, numbers)
                raise UsageError(f"stream {stream!r} has no outcome {name[:80]!r} that is a single number; {hint}")
        arms = tuple(Arm(choice, float(percent)) for choice, percent in zip(choices, percents, strict=True))
        test = self.metric, tuple(self.guardrails), self.alpha, self.effect
        return Experiment(seams.rng.randbytes(16), arms, seams.now(), stream, *test)


def _stream_with(metric: str, schema: Schema, usual: str) -> str:
    outcomes = {name: [field.name for field in stream.outcome] for name, stream in schema.streams.items()}
    streams = [name for name, fields in outcomes.items() if metric in fields]
    if not streams:
        known = dict.fromkeys(field for fields in outcomes.values() for field in fields)
        hint = suggest(metric, known) if known else "declare it under [streams.NAME.outcome]"
        raise UsageError(f"no stream has the outcome {metric[:80]!r}; {hint}")
    if len(streams) > 1 and usual not in streams:
        raise UsageError(f"{' and '.join(streams)} each have the outcome {metric!r}; choose one with --stream")
    return usual if usual in streams else streams[0]


def encoded_values(values: Sequence[Any]) -> list[str]:
    """Each as JSON. They must be of one type, since a game uses only values of its default's type."""
    if len(kinds := {kind_of(value) for value in values if value is not None}) > 1:
        raise UsageError(f"the values are of different types: {' and '.join(sorted(map(str, kinds)))}")
    encoded = [msgspec.json.encode(value) for value in values]
    for value, data in zip(values, encoded, strict=True):
        if len(data) > VALUE_BYTES_MAX:
            raise UsageError(f"a value takes {len(data):,} bytes as JSON, and the limit is {VALUE_BYTES_MAX:,}")
        if kind_of(value) == "number" and not abs(value) <= 2**53:
            raise UsageError("a number must lie within 2^53 of zero, so that every client can hold it")
        if kind_of(value) == "text" and "\0" in value:
            raise UsageError("a text cannot hold a zero byte")
    return [data.decode() for data in encoded]


def parse_value(text: str) -> Any:
    """What a person typed: JSON, or else plain text."""
    try:
        data = (text.lower() if text.lower() in ("true", "false") else text).encode()
    except UnicodeEncodeError:
        raise UsageError("a value must be UTF-8") from None
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise UsageError(f"{text[:80]!r} is not valid JSON: {error}") from None
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):  # Such as .5, which JSON lacks.
            return number
    return text


def parse_metric(text: str, *, is_guardrail: bool = False) -> OutcomeMetric:
    """Reads `won`, `seconds:lower`, or for a guardrail `crashed:lower` and `score:higher:5`."""
    parts = text.split(":")
    if len(parts) in ((2, 3) if is_guardrail else (1, 2)):
        fields = dict(zip(("name", "direction", "tolerance"), parts, strict=False))
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(fields | {"tolerance": parse_value(fields.get("tolerance", "0"))}, OutcomeMetric)
    if is_guardrail:
        form = "FIELD:higher or FIELD:lower, for the way that is better, then optionally :TOLERANCE"
        raise UsageError(f"{text[:80]!r} is not a guardrail; write {form}")
    raise UsageError(f"{text[:80]!r} is not a metric; write FIELD, or FIELD:lower if less is better")
