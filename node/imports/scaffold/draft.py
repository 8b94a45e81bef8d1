"""A stream and a model, written out as a project file with comments."""

import json
import re
from dataclasses import dataclass, field

import msgspec

from peerloom.datavault.schema import Field, Stream


@dataclass
class Draft:
    stream: Stream
    inputs: list[str]
    targets: list[str]  # With none, or with no inputs, the model is written as a comment.
    notes: dict[str, str] = field(default_factory=dict)  # Beside a field.
    left_out: dict[str, str] = field(default_factory=dict)  # Columns that are not declared, and why.
    others: list["Draft"] = field(default_factory=list)  # More streams. Each model is then named after its stream.


def blank_draft(stream: str) -> Draft:
    fields = (
        Field("position", "float32", (2,)),
        Field("health", "uint8", max=100),
        Field("action", "uint8", classes=4),
    )
    notes = {"position": "Replace these three with your game's.", "action": "One of 0, 1, 2 and 3."}
    return Draft(Stream(stream, fields, (Field("won", "bool"),)), ["position", "health"], ["action"], notes)


def _value(value: object) -> str:
    """JSON's strings, numbers and lists are TOML's too, once DEL is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _line(declared: Field, note: str = "") -> str:
    settings = msgspec.to_builtins(declared)
    name = _key(settings.pop("name"))
    table = ", ".join(f"{key} = {_value(value)}" for key, value in settings.items())
    return f"{name} = {{ {table} }}" + f" # {note}" * bool(note)


def project_text(name: str, draft: Draft, model: str) -> str:
    lines = ["# A Peerloom project. Try it with: peerloom up peerloom.toml --home dev", f"name = {_value(name)}"]
    for each in (draft, *draft.others):
        lines += _tables(each, f"{model}_{each.stream.name}" if draft.others else model)
    return "\n".join(lines) + "\n"


def _tables(draft: Draft, model: str) -> list[str]:
    stream, trainable = draft.stream, bool(draft.inputs and draft.targets)
    fields = [_line(each, draft.notes.get(each.name, "")) for each in stream.fields]
    fields += [f"# {_value(column)} is left out: {why}" for column, why in draft.left_out.items()]
    outcome = [_line(each) for each in stream.outcome] or ['# won = { dtype = "bool" }']
    table = [
        f"[models.{_key(model)}]",
        'task = "imitation" # Or "prediction", "reward" or "anomaly".',
        f"stream = {_value(stream.name)}",
        f"inputs = {_value(draft.inputs)}",
        f"target = {_value(draft.targets[0] if len(draft.targets) == 1 else draft.targets)}",
    ]
    return [
        "",
        "# What one sample holds. Only the fields declared here ever leave a player's machine.",
        "# dtype: bool, int8 to int64, uint8 to uint64, float16 to float64, text, identifier (sent as a pseudonym)",
        "# or timestamp (sent to the hour). Optional: shape, classes, min, max, default, and max_bytes for text.",
        "# With max_items, a field is a list of up to that many such values.",
        "# A live network can gain fields that have a default. It cannot change a dtype or a shape.",
        f"[streams.{_key(stream.name)}.fields]",
        *fields,
        "",
        "# What a whole episode holds, set by episode.outcome(...).",
        f"[streams.{_key(stream.name)}.outcome]",
        *outcome,
        "",
        "# A model that learns to do what players did. The game asks for it by this name.",
        *(table if trainable else [f"# {line}" for line in table]),
        "",
        "# New versions can reach players in stages, and be rolled back if an outcome gets worse.",
        f"# [models.{_key(model)}.rollout]",
        f"# metric = {_value(stream.outcome[0].name if stream.outcome else 'won')}",
        "# stages = [5, 25, 100]",
    ]
