"""Plays a game at random, and leaves the play in FOLDER/play.npz: ENV_ID STEPS FOLDER.

If its observations are frames, it prints the bytes that each lossless video codec takes for them, without a container.
"""

import json
import os
import sys

import av
import gymnasium
import numpy as np

CODECS = {
    "lossless x264": ("libx264rgb", "rgb24", {"qp": "0", "preset": "veryslow"}),
    "FFV1": ("ffv1", "bgr0", {"coder": "range_tab", "context": "1"}),
}


def play(env, steps):
    """Whole episodes, the same ones each time, until there are `steps`."""
    env.action_space.seed(0)
    columns = {name: [] for name in ("observation", "action", "reward", "final", "length", "terminated")}
    while len(columns["action"]) < steps:
        observation, _ = env.reset(seed=len(columns["final"]))
        start, ended = len(columns["action"]), False
        while not ended:
            columns["observation"].append(np.array(observation))
            columns["action"].append(action := env.action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(action)
            columns["reward"].append(reward)
            ended = terminated or truncated
        columns["final"].append(np.array(observation))
        columns["length"].append(len(columns["action"]) - start)
        columns["terminated"].append(terminated)
    return columns


def video_bytes(frames, codec, pixel_format, options):
    """With one key frame, so that the codec's contexts last."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.options, encoder.gop_size, encoder.framerate = pixel_format, options, len(frames), 60
    size = 0
    for number, frame in enumerate(frames):
        picture = av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format=pixel_format)
        picture.pts = number
        size += sum(packet.size for packet in encoder.encode(picture))
    return size + sum(packet.size for packet in encoder.encode(None))


def main(env_id, steps, folder):
    os.chdir(folder)  # ViZDoom writes its settings where it runs.
    env = gymnasium.make(env_id)
    if isinstance(env.observation_space, gymnasium.spaces.Dict):
        env = gymnasium.wrappers.TransformObservation(env, lambda seen: seen["screen"], env.observation_space["screen"])
    columns = play(env, int(steps))
    env.close()
    np.savez("play.npz", **columns)
    frames, ffmpeg = columns["observation"], f"FFmpeg {av.ffmpeg_version_info}"
    codecs = CODECS if frames[0].ndim == 3 else {}
    print(json.dumps({f"{name}, {ffmpeg}": video_bytes(frames, *settings) for name, settings in codecs.items()}))


main(*sys.argv[1:])
