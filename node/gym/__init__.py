"""Record a Gymnasium environment in one line: `env = record(env, node)`. It needs the `gymnasium` package."""

from peerloom.node.gym.spaces import stream_of
from peerloom.node.gym.wrappers import RecordEpisodes, RecordVectorEpisodes, record

__all__ = ["RecordEpisodes", "RecordVectorEpisodes", "record", "stream_of"]
