"""What is taken out of samples before they are sealed: who they name, and exactly when they happened."""

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Field, RowCodec
from peerloom.datavault.schema.fields import COUNT, IDENTIFIER_DIGITS, RESOLUTION_DEFAULT_S
from peerloom.datavault.schema.lists import items_of, list_column, trimmed
from peerloom.datavault.schema.values import Array


def _private(fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields if field.dtype in ("identifier", "timestamp")]


def _anonymous(field: Field, values: Array, key: bytes) -> Array:
    if field.max_items:
        return list_column(field, values[COUNT], _anonymous(field.item, items_of(values), key))
    if field.dtype == "timestamp":
        return np.asarray(values - values % (field.resolution_s or RESOLUTION_DEFAULT_S))
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    pseudonyms = [name and hmac.digest(key, name, "sha256").hex()[:IDENTIFIER_DIGITS] for name in distinct.tolist()]
    return np.array(pseudonyms, field.storage)[places].reshape(values.shape)


def _anonymous_values(codec: RowCodec, packed: Mapping[str, bytes], key: bytes) -> dict[str, bytes]:
    private = codec.unpack_some({name: data for name, data in packed.items() if name in codec.fields})
    anonymous = {name: _anonymous(codec.fields[name], value, key).tobytes() for name, value in private.items()}
    return {**packed, **{name: trimmed(codec.fields[name], data) for name, data in anonymous.items()}}


def anonymize(batch: Batch, key: bytes) -> Batch:
    """Identifiers become pseudonyms under `key`, and timestamps are rounded down, in rows, finals and outcomes."""
    fields, outcome = _private(batch.stream.fields), _private(batch.stream.outcome)
    if not fields and not outcome:
        return batch
    columns = batch.columns | {field.name: _anonymous(field, batch.columns[field.name], key) for field in fields}
    finals, outcomes = RowCodec(fields), RowCodec(outcome)
    segments = [
        msgspec.structs.replace(
            segment,
            final=_anonymous_values(finals, segment.final, key),
            outcome=_anonymous_values(outcomes, segment.outcome, key),
        )
        for segment in batch.segments
    ]
    return replace(batch, columns=columns, segments=segments)
