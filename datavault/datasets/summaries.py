"""What the index knows of each episode, with no shard opened."""

from typing import NamedTuple

from peerloom.datavault.batch import End, Segment
from peerloom.datavault.datasets.cleaning import widened
from peerloom.datavault.datasets.intake import StoredEnding
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.wire import decode

# A page of episodes. With one max(), SQLite takes the other columns from that row: the ending, or else the last piece.
SUMMARIES = (
    "SELECT shard, number, sum(stop - start), episode, stop, end, ending, max((end IS NOT NULL) << 54 | stop) "
    "FROM pieces INDEXED BY pieces_by_episode CROSS JOIN shards ON shards.id = shard "
    "WHERE episode > ? AND +stream = ? AND +seq <= ? AND {held} GROUP BY episode ORDER BY episode LIMIT 16384"
)


class EpisodeSummary(NamedTuple):
    samples: int
    last: Segment  # With the episode's id, its last context and, if it has ended, its end and outcome.


def last_segment(stream: Stream, episode: bytes, stop: int, end: End | None, ending: bytes | None) -> Segment:
    """From a row of the table `pieces`. It has no rows and no `final`."""
    if ending is None:
        return Segment(episode, stop, 0)
    stored = decode(ending, StoredEnding)
    return Segment(episode, stop, 0, stored.context, end, outcome=widened(stream.outcome, stored.outcome))
