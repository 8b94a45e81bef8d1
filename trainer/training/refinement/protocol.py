"""What the studio and a worker say to each other. The studio dials the worker, so no sample passes through an edge.

The studio sends a job in parts, then follows it until the worker has sent back a signed answer, also in parts.
"""

from typing import Annotated

from msgspec import Meta

from peerloom.netflow.base.wire import Bytes16, Count, Label, Message
from peerloom.netflow.methods import BLOB_BYTES_MAX, Empty, Feed, Method
from peerloom.node.releases.model_spec import ModelSpec

JOB_FORMAT = 1
PURPOSE = "refinement"
PART_BYTES = 4 * 2**20
SEGMENT_BYTES_MAX = 2**30  # Uncompressed.
JOB_BYTES_MAX = 2**31


class Job(Message):
    model: Label
    spec: ModelSpec  # It must be the one in the worker's charter.
    layout: str  # Of a row, to be sure that both ends mean the same.
    snapshot: bytes  # The version to start from.
    rows: bytes  # One lz4 block.
    count: Annotated[int, Meta(ge=1, le=SEGMENT_BYTES_MAX)]
    steps: Annotated[int, Meta(ge=1, le=10**8)]
    seed: Count
    format: int = JOB_FORMAT


class Answer(Message):
    """Signed by the worker."""

    job: Bytes16
    diff: bytes  # From the job's version.


class JobPart(Message):
    job: Bytes16
    offset: Annotated[int, Meta(ge=0, le=JOB_BYTES_MAX)]
    data: bytes


class JobStart(Message):
    job: Bytes16


class JobEvent(Message):
    steps: Count = 0
    data: bytes = b""  # The next part of the signed answer.


SEND = Method("refinement/send/1", JobPart, Empty, access="studio", request_bytes_max=BLOB_BYTES_MAX)
RUN = Feed("refinement/run/1", JobStart, JobEvent, access="studio", event_bytes_max=BLOB_BYTES_MAX)
