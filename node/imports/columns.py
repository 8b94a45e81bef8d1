"""Which column of a file is which field, and which ones tell episodes, endings and players."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerloom.datavault.batch import End
from peerloom.datavault.schema import FieldError, Stream
from peerloom.datavault.tables.cells import TRUTHS
from peerloom.datavault.tables.outcomes import outcome_columns
from peerloom.datavault.tables.rows import CONTEXT_KEYS, ENDING_KEYS, plain_name, standard_name
from peerloom.node.imports.metadata import label_of

# Among them are those of D4RL, LeRobot, Minari and RLlib.
_TERMINATED = ("terminated", "terminateds", "terminations", "terminals", "terminal", "next_terminated")
_DONE = ("done", "dones", "next_done")  # True for either kind of ending.
_TRUNCATED = ("truncated", "truncateds", "truncations", "next_truncated", "timelimit_truncated")
_TIMEOUTS = ("timeouts", "timeout")  # Only beside an end column: many games have timeouts of their own.
_PLAIN_FLAGS = ("terminated", "truncated", "done")  # They end episodes whatever dtype a stream gives them.
_USUAL_NAMES = {
    "episode": (
        "_episode", "episode", "episode_id", "episode_index", "eps_id", "game", "game_id", "match", "match_id",
        "session", "session_id", "run_id",
    ),
    "end": ("_end", *_TERMINATED, *_DONE),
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


class ColumnLayout:
    """What the keys of a row mean. Rows with the same keys share one."""

    def __init__(self, keys: Sequence[str], stream: Stream, roles: Roles) -> None:
        self._keys = set(keys)
        self._declared = {field.name for field in (*stream.fields, *stream.outcome)}
        self._by_name: dict[str, list[str]] = {}
        for each in keys:
            self._by_name.setdefault(standard_name(each), []).append(each)
        self._fields = {plain_name(field.name): field for field in stream.fields}
        self.fields = {field.name: key for field in stream.fields if (key := self._find(field.name))}
        self._defaulted = [field.name for field in stream.fields if field.default is not None]
        self._lacks_required = any(field.default is None and field.name not in self.fields for field in stream.fields)
        self._is_plain = not self._defaulted and all(name == key for name, key in self.fields.items())
        self.episode = self._role("episode", roles.episode)
        self.is_export = self.episode == "_episode" and "_offset" in self._keys  # Written by `data export`.
        self.end = self._role("end", "_end" if self.is_export and roles.end is None else roles.end)
        self.player = self._role("player", roles.player)
        shares = not self.is_export and "_outcome" not in self._keys  # One column, for a field and an outcome.
        self.outcomes = {
            field.name: key
            for name, field in outcome_columns(stream).items()
            if (key := self._find(name) or (self._find(field.name) if shares else None))
        }
        if self.is_export and roles.player is None and self.player in self.outcomes.values():
            self.player = None
        # RLlib's agents share an episode's id, and each has a trajectory of its own.
        self.agent = self._find("agent_id") if plain_name(self.episode or "") == "eps_id" else None
        self.truncated = self.done = None
        if roles.end and self.end and plain_name(self.end) in (*_TRUNCATED, *_TIMEOUTS):
            self.truncated, self.end = self.end, self._role("end", None)
        elif roles.end != "" and not self.is_export:
            self.truncated = self._flag(_TRUNCATED) or (self._flag(_TIMEOUTS) if self.end else None)
            self.done = self._flag(_DONE) if plain_name(self.end or "") in _TERMINATED else None
        self.endings = [key for key in (self.end, self.truncated, self.done) if key]
        self._end_is_exact = plain_name(self.end or "") in _TERMINATED
        self.metadata = [key for key in keys if key in _METADATA_KEYS]
        telling = {*self.outcomes.values(), *self.metadata, *self.endings, self.episode, self.agent, self.player}
        self.labels = [key for key in keys if key in telling]  # Those that are about the episode.
        used = {*self.fields.values(), *self.labels}
        self.ignored = [key for key in keys if key not in used and not key.startswith("_")]

    def values(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row by field name. A blank counts as left out."""
        if self._is_plain:
            return row
        values = {name: row[key] for name, key in self.fields.items()}
        for name in self._defaulted:
            if name in values and values[name] is None:
                del values[name]
        # Other columns are passed on only so that the error for a missing field can suggest one.
        return {key: row[key] for key in self.ignored} | values if self._lacks_required else values

    def episode_of(self, row: dict[str, Any]) -> str | None:
        """The label that the rows of one episode share."""
        label = label_of(row, self.episode)
        return f"{label}\0{label_of(row, self.agent)}" if label and self.agent else label

    def ending(self, row: dict[str, Any]) -> End | None:
        """A column such as `done` is true for either kind of ending, so there the one for timeouts decides."""
        value = row[self.end] if self.end else None
        if type(value) is str and value in _ENDS:
            return _ENDS[value]
        if value is None and not self.truncated and not self.done:
            return None
        end = _end(self.end, value) if self.end else None
        if end and (self._end_is_exact or str(row[self.end or ""]).strip().lower() in _ENDS):
            return end
        timed_out = any(_end(key, row[key]) for key in (self.truncated, self.done) if key)
        return "truncated" if timed_out else end

    def _find(self, name: str) -> str | None:
        if name in self._keys:
            return name
        spellings = [key for key in self._by_name.get(standard_name(name), ()) if key not in self._declared]
        spellings = [key for key in spellings if plain_name(key) == plain_name(name)] or spellings
        if len(spellings) > 1:
            raise FieldError(name, f"could be column {spellings[0]!r} or {spellings[1]!r}")
        return spellings[0] if spellings else None

    def _flag(self, names: Sequence[str]) -> str | None:
        """The first of these columns. A field of the game's own, such as a count of `terminals`, ends nothing."""
        for name in names:
            field = self._fields.get(name)
            fits = field is None or (not field.shape and (field.dtype == "bool" or name in _PLAIN_FLAGS))
            if fits and (key := self._find(name)):
                return key
        return None

    def _role(self, role: str, named: str | None) -> str | None:
        if named is not None:
            return self._find(named) if named else None
        if role == "end":
            return self._flag(_USUAL_NAMES[role])
        # A declared `player` may be whose turn it is, and a declared `game` which one is being played.
        for name in _USUAL_NAMES[role]:
            field = self._fields.get(name)
            fits = field is None or field.dtype == "identifier" or name.endswith(("_id", "_name", "_index", "episode"))
            if fits and (key := self._find(name)):
                return key
        return None


def _end(column: str, value: Any) -> End | None:
    if isinstance(value, list | np.ndarray) and len(value) == 1:  # LeRobot gives a flag the shape (1,).
        value = value[0]
    word = value.strip().lower() if isinstance(value, str) else value.item() if isinstance(value, np.generic) else value
    if isinstance(word, str):
        if word in _ENDS:
            return _ENDS[word]
        word = {"": False, "0": False, "1": True, "0.0": False, "1.0": True, **TRUTHS}.get(word, word)
    if word is None or (isinstance(word, int | float) and word in (0, 1)):
        return "terminated" if word else None
    raise FieldError(column, f"ends episodes, so it is true, false, or one of {', '.join(_ENDS)}; not {value!r:.60}")
