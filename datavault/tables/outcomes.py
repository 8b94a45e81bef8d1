"""An episode's outcome as columns beside a stream's fields, in SQL and in exports."""

from peerloom.datavault.batch import Segment
from peerloom.datavault.schema import Field, Stream, default_of
from peerloom.datavault.schema.lists import trimmed


def outcome_columns(stream: Stream) -> dict[str, Field]:
    """The outcome's fields by column name. One that shares its name with a field is `_outcome_NAME`."""
    taken = {field.name.lower() for field in stream.fields}
    return {"_outcome_" * (field.name.lower() in taken) + field.name: field for field in stream.outcome}


class Outcomes:
    def __init__(self, stream: Stream) -> None:
        self.columns = outcome_columns(stream)
        defaulted = [field for field in stream.outcome if field.default is not None]
        self._defaults = {field.name: trimmed(field, default_of(field).tobytes()) for field in defaulted}

    def packed(self, ending: Segment | None) -> dict[str, bytes]:
        """By field name. A default stands in for a value that the game left out, unless the episode was abandoned."""
        if ending is None or ending.end is None:
            return {}
        return ending.outcome if ending.end == "abandoned" else self._defaults | ending.outcome
