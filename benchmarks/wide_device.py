"""What a game calls, at a usual size and at ten times that, against one real edge.

The Python rows share one node, whose sidecar is suspended while a catch-up builds. The HTTP rows share one micro daemon
and one kept-alive connection, and their bodies are encoded before the clock starts. A run that drops a sample fails.
The dashboard's rows are in `support/crowded_dashboard.py`.
"""

import contextlib
import functools
import http.client
import json
import tempfile
from pathlib import Path

import gymnasium
import msgspec
import numpy as np
import onnx
import psutil

from benchmarks.harness import Row
from benchmarks.support import crowded_dashboard
from benchmarks.support.growth import SCALE, growth, seconds
from benchmarks.support.publishing import publish_file
from peerloom.node import MicroNode
from peerloom.node.gym import record
from tests.support.live import Live
from tests.support.local_api import micro
from tests.support.processes import run_cli

WIDE = [f"field_{number}" for number in range(200)]
PROJECT = f"""
name = "wide"
[streams.steps.fields]
serial = "uint32"
pair = {{ dtype = "float32", shape = [2] }}
[streams.wide.fields]
{"".join(f'{name} = "float32"{chr(10)}' for name in WIDE)}
[streams.chat.fields]
said = {{ dtype = "text", max_bytes = 200 }}
who = "identifier"
at = "timestamp"
[streams.frames.fields]
frame = {{ dtype = "uint8", shape = [480, 640, 3] }}
[streams.pole.fields]
observation = {{ dtype = "float32", shape = [4] }}
action = {{ dtype = "uint8", classes = 2 }}
reward = "float64"
[models.echo]
[models.glance]
"""
FRAME_SHAPE = (4, 84, 84)
DICE = np.random.default_rng(0)


def both(name, measure, usual):
    return growth(name.format(f"{usual:,}"), measure(usual), measure(SCALE * usual))


def steps(node, count, player=None):
    with node.episode("steps", player) as episode:
        for serial in range(count):
            episode.record(serial=serial, pair=(serial, 0.5))


def batch(node, count):
    node.episode("steps").record_batch(serial=np.arange(count), pair=np.ones((count, 2), np.float32))


def wide(node, count):
    episode, sample = node.episode("wide"), dict(zip(WIDE, DICE.random(len(WIDE)).tolist(), strict=True))
    for _ in range(count):
        episode.record(**sample)


def chat(node, count):
    episode = node.episode("chat")
    for number in range(count):
        episode.record(said=f"où est la clé {number} ?", who=f"player {number % 50}", at=1.8e9 + number)


def frames(node, count):
    episode, frame = node.episode("frames"), np.zeros((480, 640, 3), np.uint8)
    for number in range(count):
        frame[number % 480] = DICE.integers(256, size=(640, 3))
        episode.record(frame=frame)


def tiny_episodes(node, count):
    for _ in range(count):
        steps(node, 1)


def players(node, count):
    for number in range(count):
        steps(node, 10, f"player {number}")


def vector(node, count):
    envs = record(gymnasium.make_vec("CartPole-v1", count), node, "pole")
    envs.reset(seed=0)
    for actions in DICE.integers(2, size=(200, count)):
        envs.step(actions)
    envs.close()


def single(node, count):
    env = record(gymnasium.make("CartPole-v1"), node, "pole")
    env.reset(seed=0)
    for action in DICE.integers(2, size=count).tolist():
        if any(env.step(action)[2:4]):
            env.reset()
    env.close()


def flush(node):
    assert node.flush(120)
    assert not node.status()["capture"]["dropped"]


def python_rows(node):
    def sent(play, count):
        return seconds(lambda: (play(node, count), flush(node)))

    def caught_up(play, count):
        sidecar = psutil.Process(node.status()["sidecar"]["pid"])
        sidecar.suspend()
        try:
            play(node, count)
        finally:
            sidecar.resume()
        return seconds(lambda: flush(node))

    def forgotten(forget, count):
        assert node.forget(120)
        sent(players, count)
        return seconds(forget)

    flush(node)
    for name, play, usual in (
        ("{} samples", steps, 20_000),
        ("a batch of {}", batch, 200_000),
        ("{} samples of 200 fields", wide, 1000),
        ("{} samples of text, identifier and time", chat, 3000),
        ("{} frames of 0.9 MB", frames, 10),
        ("{} episodes of one sample", tiny_episodes, 2000),
        ("{} players", players, 300),
        ("{} CartPole steps", single, 3000),
        ("200 steps of {} CartPoles", vector, 32),
    ):
        yield both(f"record and flush, Python, {name}", functools.partial(sent, play), usual)
    yield both("catch-up, {} frames of 0.9 MB", functools.partial(caught_up, frames), 30)
    yield both("catch-up, {} samples", functools.partial(caught_up, steps), 50_000)
    yield both("catch-up, {} players", functools.partial(caught_up, players), 1000)
    for name, forget in (
        ("Python, all", lambda: node.forget(120)),
        ("Python, one", lambda: node.forget(120, player="player 7")),
        ("CLI, one", lambda: run_cli("forget", "--home", node.home, "--player", "player 7")),
    ):
        yield both(f"forget, {name} of {{}} players", functools.partial(forgotten, forget), 100)


def http_rows(api):
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port)

    def post(path, bodies, codec=msgspec.json):
        headers = {"authorization": api.headers["authorization"], "content-type": f"application/{codec.__name__[8:]}"}

        def send(encoded):
            for body in encoded:
                connection.request("POST", f"/v1/{path}", body, headers)
                answer = json.load(connection.getresponse())
                assert answer.get("kept") or answer.get("outputs") or answer.get("done"), answer

        return seconds(functools.partial(send, [codec.encode(body) for body in bodies]))

    def recorded(bodies, codec=msgspec.json):
        return post("record", bodies, codec) + post("flush", [{"timeout": 120}])

    def samples(count):
        return {"stream": "steps", "samples": [{"serial": number, "pair": [0.25, 0.5]} for number in range(count)]}

    def singly(count):
        return recorded([samples(1) | {"episode": f"e{count}", "sequence": n} for n in range(count)])

    def columns(count):
        return recorded([{"stream": "wide", "columns": dict.fromkeys(WIDE, DICE.random(count).tolist())}])

    def pictures(count):
        return recorded([{"stream": "frames", "samples": [{"frame": bytes(921_600)}]}] * count, msgspec.msgpack)

    def forget(count):
        recorded([samples(10) | {"player": f"player {number}"} for number in range(count)])
        return post("forget", [{"everyone": True, "timeout": 120}])

    def infer(count):
        return post("models/echo/infer", [{"inputs": {"pair": [1, 2]}, "player": f"p{n}"} for n in range(count)])

    def infer_many(count):
        return post("models/echo/infer", [{"columns": {"pair": DICE.random((count, 2)).tolist()}}])

    def infer_frames(codec, frame, count):
        return post("models/glance/infer", [{"inputs": {"frame": frame}}] * count, codec)

    api.put("/consent", json={"consent": True})
    for model in ("echo", "glance"):
        assert api.get(f"/models/{model}", params={"timeout": 120}).json()["version"]
    with contextlib.closing(connection):
        infer(1)
        yield both("infer, HTTP, {} players' requests", infer, 200)
        yield both("infer, HTTP, a batch of {}", infer_many, 20_000)
        frame = DICE.random(FRAME_SHAPE, np.float32)
        for form, codec, value in (("JSON", msgspec.json, frame.tolist()), ("bytes", msgspec.msgpack, frame.tobytes())):
            infer_frames(codec, value, 1)
            yield both(f"infer, HTTP, {{}} frames as {form}", functools.partial(infer_frames, codec, value), 20)
        yield both("forget, HTTP, all of {} players", forget, 100)
        yield both("record and flush, HTTP, {} requests of one sample", singly, 200)
        yield both(
            "record and flush, HTTP, {} samples in one request", lambda count: recorded([samples(count)]), 10_000
        )
        yield both("record and flush, HTTP, 200 columns of {}", columns, 300)
        yield both("record and flush, HTTP, {} frames of 0.9 MB", pictures, 10)


def publish_glance(network):
    """A model that takes a frame and does next to nothing, so that the interface is what is timed."""
    signature = f"(float[batch, {str(FRAME_SHAPE)[1:-1]}] frame) => (float[batch, 4, 1, 1] light)"
    text = f'<ir_version: 10, opset_import: ["": 18]> glance {signature} {{ light = GlobalAveragePool(frame) }}'
    onnx.save(onnx.parser.parse_model(text), network.model_file)
    publish_file(network, "glance", network.model_file)


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Live(folder, PROJECT) as network:
            with MicroNode(network.network_file, folder / "game", consent=True) as node:
                rows = list(python_rows(node))
            network.publish("echo", [2, 3])
            publish_glance(network)
            with micro(network, folder / "daemon") as api:
                rows += http_rows(api)
    return rows + crowded_dashboard.rows()
