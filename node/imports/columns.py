"""Which column of a file is which field, and which ones tell episodes, endings and players."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerloom.datavault.batch import End
from peerloom.datavault.schema import FieldError, Stream
from peerloom.datavault.tables.cells import TRUTHS
from peerloom.datavault.tables.rows import CONTEXT_KEYS, ENDING_KEYS, plain_name

_USUAL_NAMES = {
    "episode": (
        "_episode", "episode", "episode_id", "game", "game_id", "match", "match_id", "session", "session_id", "run_id",
    ),
    "end": ("_end", "terminated", "done"),
    "player": ("player", "player_id", "player_name", "user", "user_id", "user_name", "username"),
}  # fmt: skip
_METADATA_KEYS = {"_offset", *CONTEXT_KEYS, *ENDING_KEYS}
_ENDS: dict[str, End] = {"terminated": "terminated", "truncated": "truncated", "abandoned": "abandoned"}


@dataclass(frozen=True)
class Roles:
    """The columns that the user named. None looks for the usual names, and "" uses no column."""

    episode: str | None = None
    end: str | None = None
    player: str | None = None


class Layout:
    """What the keys of a row mean. Rows with the same keys share one."""

    def __init__(self, keys: Sequence[str], stream: Stream, roles: Roles) -> None:
        self._stream = stream
        self._keys = set(keys)
        self._declared = {field.name for field in (*stream.fields, *stream.outcome)}
        self._by_plain: dict[str, list[str]] = {}
        for each in keys:
            self._by_plain.setdefault(plain_name(each), []).append(each)
        self.fields = {field.name: key for field in stream.fields if (key := self._find(field.name))}
        self.outcomes = {field.name: key for field in stream.outcome if (key := self._find(field.name))}
        self.renames = any(name != key for name, key in self.fields.items())
        self.defaulted = [field.name for field in stream.fields if field.default is not None]
        self.episode = self._role("episode", roles.episode)
        self.is_export = self.episode == "_episode" and "_offset" in self._keys  # Written by `data export`.
        self.end = self._role("end", "_end" if self.is_export and roles.end is None else roles.end)
        self.player = self._role("player", roles.player)
        self.truncated = self._find("truncated") if roles.end is None and not self.is_export else None
        self.metadata = [key for key in keys if key in _METADATA_KEYS]
        telling = {*self.outcomes.values(), *self.metadata, self.episode, self.end, self.player, self.truncated}
        self.labels = [key for key in keys if key in telling]  # Those that are about the episode.
        used = {*self.fields.values(), *self.labels}
        self.ignored = [key for key in keys if key not in used and not key.startswith("_")]

    def values(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row by field name. A blank counts as left out."""
        values = {name: row[key] for name, key in self.fields.items()} if self.renames else row
        for name in self.defaulted:
            if name in values and values[name] is None:
                values = {key: value for key, value in values.items() if key != name}
        return values

    def ending(self, row: dict[str, Any]) -> End | None:
        """`done` is true for either kind of ending, so there `truncated` decides."""
        end = _end(self.end, row[self.end]) if self.end else None
        if end and plain_name(self.end or "") != "done":
            return end
        return "truncated" if self.truncated and _end(self.truncated, row[self.truncated]) else end

    def _find(self, name: str) -> str | None:
        if name in self._keys:
            return name
        spellings = [key for key in self._by_plain.get(plain_name(name), ()) if key not in self._declared]
        if len(spellings) > 1:
            raise FieldError(name, f"could be column {spellings[0]!r} or {spellings[1]!r}")
        return spellings[0] if spellings else None

    def _role(self, role: str, named: str | None) -> str | None:
        if named is not None:
            return self._find(named) if named else None
        # A declared `player` may be whose turn it is, and a declared `game` which one is being played.
        fields = {plain_name(field.name): field for field in self._stream.fields}
        for name in _USUAL_NAMES[role]:
            field = fields.get(name)
            fits = field is None or field.dtype == "identifier" or name.endswith(("_id", "_name", "episode"))
            if (fits or (role == "end" and not fields[name].shape)) and (key := self._find(name)):
                return key
        return None


def _end(column: str, value: Any) -> End | None:
    word = value.strip().lower() if isinstance(value, str) else value.item() if isinstance(value, np.generic) else value
    if isinstance(word, str):
        if word in _ENDS:
            return _ENDS[word]
        word = {"": False, "0": False, "1": True, "0.0": False, "1.0": True, **TRUTHS}.get(word, word)
    if word is None or (isinstance(word, int | float) and word in (0, 1)):
        return "terminated" if word else None
    raise FieldError(column, f"ends episodes, so it is true, false, or one of {', '.join(_ENDS)}; not {value!r:.60}")
