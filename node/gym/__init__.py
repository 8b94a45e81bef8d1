"""Runs in the game's process: `env = record(env, node)` records a Gymnasium or PettingZoo environment."""

from peerloom.node.gym.spaces import stream_of, streams_of
from peerloom.node.gym.wrappers import RecordEpisodes, RecordVectorEpisodes, record

__all__ = ["RecordEpisodes", "RecordVectorEpisodes", "record", "stream_of", "streams_of"]
