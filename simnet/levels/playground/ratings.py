"""A designer's ratings. Each is an import by the player "playground", so it is stored, used and erased like any other.

The episode's id is a hash of what was rated, so one result has one rating. A correction leaves the old shard out of
the dataset, as `data exclude` does. Erasing it would have the generator trained afresh.
"""

import hashlib
import json
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from peerloom.datavault.schema import Field, RowCodec, Stream
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports import import_file
from peerloom.node.imports.metadata import check_values
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.node.studio import Studio

PLAYER = "playground"
_STARS_MAX = 11

Outcome = dict[str, bool | int | float]


def rating_field(spec: ModelSpec, stream: Stream) -> Field | None:
    """The first field of the generator's feedback that holds a few whole numbers."""
    outcome = {each.name: each for each in stream.outcome}
    for each in (outcome[name] for name in (spec.generator.feedback if spec.generator else ())):
        if "int" in each.dtype and each.min is not None and each.max is not None and each.max - each.min < _STARS_MAX:
            return each
    return None


def episode_id(sample: Mapping[str, Any], prompt: str) -> bytes:
    return hashlib.sha256(json.dumps([sample, prompt], sort_keys=True).encode()).digest()[:16]


def prompt_to_store(prompt: str, understood: Sequence[str], field: Field) -> str:
    """The prompt or, if it is too long for the field, the phrases found in it. A cut could change its meaning."""
    room = field.storage.itemsize
    for text in (prompt, ", ".join(understood)):
        if len(text.encode()) <= room:
            return text
    raise UsageError(f"the rating was not stored, since the field {field.name!r} holds only {room} bytes of a prompt")


class Ratings:
    def __init__(self, studio: Studio) -> None:
        self._studio, self._lock = studio, threading.Lock()

    def outcome(self, stream: str, episode: bytes) -> Outcome:
        """What is stored. It is empty if the result has not been rated."""
        catalog = self._studio.catalog
        if (ending := catalog.endings_of(stream, [episode]).get(episode)) is None:
            return {}
        values = RowCodec(catalog.stream(stream).outcome).unpack_some(ending.outcome)
        return {name: value.item() for name, value in values.items()}

    def store(self, stream: str, episode: bytes, sample: Mapping[str, Any], outcome: Outcome) -> str:
        """Returns "stored", "corrected" or "unchanged". What the stream's outcome does not declare is left out."""
        catalog = self._studio.catalog
        codec = RowCodec(catalog.stream(stream).outcome)
        with self._lock:
            catalog.refresh()
            old = self.outcome(stream, episode)
            new = old | {name: value for name, value in outcome.items() if name in codec.fields}
            if old.get("finished"):  # A later game, perhaps in another tab, does not undo a win.
                new |= {name: old[name] for name in ("finished", "time_s") if name in old}
            check_values(codec, packed := codec.pack_some(new))
            if packed == codec.pack_some(old):
                return "unchanged"
            if seqs := {seq for seq, *_ in catalog.segments(stream, episode)}:
                cids = [cid for seq, cid, _ in catalog.listing(stream, min(seqs) - 1) if seq in seqs]
                catalog.exclude(cids, "Correct a rating from the playground")
            self._import(stream, {**sample, "_episode": episode.hex(), "_offset": 0, "_outcome": new})
            if not self.outcome(stream, episode):
                raise UsageError("the dataset left the rating out; `peerloom data stats` counts what it drops")
            return "corrected" if old else "stored"

    def _import(self, stream: str, row: Mapping[str, Any]) -> None:
        with tempfile.TemporaryDirectory(dir=self._studio.home) as folder:
            (path := Path(folder, "rating.jsonl")).write_text(json.dumps({**row, "_end": "terminated"}))
            try:  # Erasing the player is about their earlier ratings, and must not discard this one.
                import_file(self._studio, path, stream, player=PLAYER, include_erased=True)
            except UsageError as error:
                raise UsageError(str(error).replace(f"{path}, line 1", "the rating does not fit the stream")) from None
