"""Times what writing each step to an MCAP file adds to it: ENV_ID STEPS."""

import json
import struct
import sys
import tempfile
from time import time_ns

import gymnasium
from mcap.writer import CompressionType, Writer
from minari_capture import best_of, measure

STEP = struct.Struct("<Bf??")  # The action, the reward, and the two ends.


class McapRecorder(gymnasium.Wrapper):
    def __init__(self, env, file, compression):
        super().__init__(env)
        self.writer = Writer(file, compression=compression)
        self.writer.start()
        self.channel = self.writer.register_channel("play", "raw", 0)

    def keep(self, observation):
        if isinstance(observation, dict):
            self.seen = observation["image"].tobytes() + bytes([observation["direction"]])
        else:
            self.seen = observation.tobytes()

    def reset(self, **options):
        result = self.env.reset(**options)
        self.keep(result[0])
        return result

    def step(self, action):
        result = self.env.step(action)
        now = time_ns()
        self.writer.add_message(self.channel, now, self.seen + STEP.pack(action, *result[1:4]), now)
        self.keep(result[0])
        return result

    def close(self):
        self.writer.finish()
        super().close()


def measure_with(compression):
    with tempfile.TemporaryFile() as file:
        return measure(sys.argv[1], int(sys.argv[2]), lambda env: McapRecorder(env, file, compression))


print(json.dumps(best_of([measure_with(compression) for compression in CompressionType])))
