"""The local HTTP API of a real daemon."""

import base64
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openapi_spec_validator import validate

from peerloom.node.models.session import onnx_runtime
from tests.support.local_api import client, micro
from tests.support.processes import started, wait_for


@pytest.fixture(scope="module")
def api(live, tmp_path_factory):
    with micro(live, tmp_path_factory.mktemp("micro"), "--build", "3.1") as api:
        assert api.get("/consent").json() == {"consent": False}
        assert not record(api, samples=samples([1]))["kept"]
        api.put("/consent", json={"consent": True})
        yield api


def samples(serials):
    return [{"serial": serial, "pair": [1, 2]} for serial in serials]


def record(api, stream="steps", **body):
    return api.post("/record", json={"stream": stream, **body}).json()


def flush(api):
    return api.post("/flush", json={"timeout": 120}).json()["done"]


def test_an_episode_in_several_requests_with_retries_and_a_bad_one(live, api):
    serials = live.serials()
    first = {"episode": "one", "sequence": 1, "samples": [samples(serials[:1])[0] | {"name": "Ada"}]}
    assert record(api, **first) == {"samples": 1, "kept": True, "ignored": ["name"], "repeated": False}
    assert record(api, **first)["repeated"]
    refused = record(api, episode="one", sequence=2, samples=samples([serials[9], -1]))
    assert (refused["error"], refused["field"], refused["row"]) == ("invalid", "serial", 1)
    assert record(api, episode="one", sequence=2, samples=samples(serials[9:10]), outcome={"won": 7})["field"] == "won"
    columns = {"serial": np.array(serials[1:4], "<u4").tobytes(), "pair": [0.5] * 6}
    last = {"stream": "steps", "episode": "one", "sequence": 2, "columns": columns, "outcome": {"won": True}}
    packed = {"content-type": "application/msgpack", "accept": "application/msgpack"}
    for repeated in (False, True):
        answer = api.post("/record", content=msgspec.msgpack.encode(last | {"end": "truncated"}), headers=packed)
        assert msgspec.msgpack.decode(answer.content)["repeated"] == repeated
    assert flush(api)
    [episode] = [each for each in live.episodes("steps") if len(each) and each.columns["serial"][0] in serials]
    assert episode.columns["serial"].tolist() == list(serials[:4])
    assert (episode.end, episode.outcome, episode.context.build) == ("truncated", {"won": True}, "3.1")


def test_an_array_may_be_nested_flat_or_bytes(live, api):
    frame = np.random.default_rng(2).integers(0, 256, (2, 64, 64), np.uint8)
    spellings = [frame.tolist(), frame.ravel().tolist(), base64.b64encode(frame).decode()]
    assert record(api, "frames", samples=[{"frame": spelling} for spelling in spellings])["samples"] == 3
    assert record(api, "frames", samples=[{"frame": spellings[1][1:]}])["field"] == "frame"
    assert flush(api)
    assert any(np.array_equal(episode.columns["frame"], [frame] * 3) for episode in live.episodes("frames"))


def test_forget_takes_one_player_and_never_guesses(live, api):
    serials = live.serials()
    for serial, player in zip(serials, ["ada", "bob"], strict=False):
        record(api, player=player, samples=samples([serial]))
    assert flush(api)
    for mistake in ({"palyer": "ada"}, {"player": None}, {"player": ""}, {}, {"player": "ada", "everyone": True}):
        assert api.post("/forget", json=mistake).status_code == 400
    assert "everyone" in api.post("/forget").json()["message"]
    for _ in range(2):  # As after a lost answer.
        assert api.post("/forget", json={"player": "ada", "timeout": 120}).json() == {"done": True, "found": True}
    assert api.post("/forget", json={"player": "Bob", "timeout": 120}).json()["error"] == "not_found"
    assert live.stored(serials) == [serials[1]]
    codes = [api.post("/erasure-code", json={"player": name}).json()["code"] for name in ("bob", "bob", None)]
    assert codes[0] == codes[1] != codes[2]
    assert api.post("/forget", json={"everyone": True, "timeout": 120}).json()["done"]
    assert live.stored(serials) == []


def test_waiting_for_a_version_then_running_it_here_and_in_the_engine(live, api):
    assert "did you mean 'served'" in api.get("/models/serve").json()["message"]
    assert api.post("/models/served/infer", json={"inputs": {"pair": [1, 1]}}).status_code == 503
    assert api.post("/models/served/infer", json={"inputs": {}, "fallback": True}).json()["outputs"] is None
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.get, "/models/served", params={"timeout": 120})
        version = live.publish("served", [2, 3])
        state = waiting.result().json()
    assert (state["version"], state["inputs"]) == (version, [{"name": "pair", "dtype": "float32", "shape": [2]}])
    one = api.post("/models/served/infer", json={"inputs": {"pair": [1, 2]}}).json()
    assert (one["version"], one["outputs"]) == (version, {"scaled": [2, 6]})
    many = api.post("/models/served/infer", json={"columns": {"pair": [1, 1, 2, 2]}}).json()
    assert many["outputs"] == {"scaled": [[2, 3], [4, 6]]}
    assert "pair" in api.post("/models/served/infer", json={"inputs": {"pair": [1]}}).json()["message"]
    file = api.get("/models/served/onnx")
    session = onnx_runtime().InferenceSession(file.content)
    assert session.run(None, {"pair": np.ones((1, 2), np.float32)})[0].tolist() == [[2, 3]]
    assert file.headers["peerloom-version"] == version


def test_an_engine_states_the_version_that_it_runs_itself(live, api):
    serials, own = live.serials(), live.publish("served", [4, 5])
    newest = live.publish("served", [6, 7])
    wait_for(lambda: api.get("/models/served").json()["version"] == newest)
    assert api.put("/models/served/running", json={"version": own}).status_code == 200
    record(api, samples=samples(serials[:1]))
    record(api, samples=samples(serials[1:2]), versions={"served": None})
    record(api, samples=samples(serials[2:3]), versions={"served": newest})
    assert record(api, samples=samples(serials[3:4]), versions={"serve": own})["error"] == "not_found"
    assert record(api, samples=samples(serials[3:4]), versions={"served": own[:12]})["error"] == "invalid"
    assert flush(api)
    contexts = {int(each.columns["serial"][0]): each.context for each in live.episodes("steps") if len(each)}
    assert [contexts[serial].versions.get("served") for serial in serials[:3]] == [own, None, newest]
    assert "served" in contexts[serials[1]].fallback
    assert serials[3] not in contexts


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ({"Authorization": ""}, "unauthorized"),
        ({"Authorization": "Bearer " + "0" * 64}, "unauthorized"),
        ({"Authorization": "Bearer é".encode()}, "unauthorized"),
        ({"Origin": "https://page.example"}, "browser"),
        ({"Origin": "null"}, "browser"),
        ({"Sec-Fetch-Site": "same-origin"}, "browser"),
        ({"Host": "rebound.example"}, "wrong_host"),
    ],
)
def test_only_a_local_program_with_the_token_is_served(api, headers, error):
    assert api.put("/consent", json={"consent": False}, headers=headers).json()["error"] == error
    assert api.get("/consent").json() == {"consent": True}


def test_the_token_is_private_and_the_port_is_on_loopback(api):
    assert api.base_url.host == "127.0.0.1"
    assert os.name == "nt" or (api.home / "api.json").stat().st_mode & 0o077 == 0


def test_broken_requests_stop_nothing(api):
    head = f"Host: localhost\r\nAuthorization: {api.headers['authorization']}\r\n".encode()
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a\r\n"
    requests = {
        b"GET /v1/status HTTP/1.1\r\n" + head + upgrade + "Sec-WebSocket-Protocol: é\r\n\r\n".encode(): b"",
        b"POST /v1/record HTTP/1.1\r\n" + head + b"Content-Length: 99999999999\r\n\r\n": b"413",
        b"\x00\xff\r\n\r\n": b"400",
    }
    for request, status in requests.items():
        with socket.create_connection((api.base_url.host, api.base_url.port), timeout=120) as connection:
            connection.sendall(request)
            assert status in connection.recv(4096)[:20]
    assert api.post("/record", content=b'{"stream": "steps", "columns": {"pair": ' + b"[" * 10**5).status_code == 400
    assert record(api, "frames", samples=[{}] * 10_000)["error"] == "too_large"
    assert "values" in record(api, samples=[{}] * 10**6)["message"]
    assert api.get("/nothing").json()["error"] == "not_found"
    assert api.get("/status").json()["role"] == "micro"


def test_closed_connections_and_abandoned_waits_free_their_slots(api):
    head = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: {api.headers['authorization']}\r\n\r\n"
    daemon = psutil.Process(api.process.pid)

    def connections():
        return sum(each.laddr.port == api.base_url.port for each in daemon.net_connections("tcp"))

    before = connections()
    for path in [
        "",
        "/v1/consent",
        "/v1/models/echo?timeout=3600&newer_than=" + str(api.get("/models/echo").json()["version"]),
    ] * 10:
        with socket.create_connection((api.base_url.host, api.base_url.port), timeout=120) as connection:
            if path:
                connection.sendall(f"GET {path} {head}".encode())
            if path == "/v1/consent":
                assert b"200" in connection.recv(4096)[:20]
    assert api.get("/consent").status_code == 200
    wait_for(lambda: connections() <= before + 1, timeout=45)  # Less than the server's own idle timeout.


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)


@given(st.sampled_from(["samples", "columns", "final", "outcome"]), JSON, JSON)
def test_any_values_are_recorded_or_refused(api, place, serial, pair):
    values = {"serial": serial, "pair": pair, "won": serial}
    body = {"stream": "steps", place: [values] if place == "samples" else values}
    assert api.post("/record", json=body).status_code in (200, 400)


def test_the_openapi_document_is_valid(api):
    document = api.get("/openapi.json").json()
    validate(document)
    assert {"/v1/record", "/v1/models/{name}/onnx"} <= document["paths"].keys()


def test_an_edge_captures_too(live):
    serials = live.serials()
    with client(live.edges[0].path) as api:
        api.put("/consent", json={"consent": True})
        record(api, player="ada", samples=samples(serials[:3]))
        assert flush(api)
    assert live.stored(serials) == list(serials[:3])


def test_a_killed_daemon_loses_and_doubles_nothing_and_the_next_leaves_with_the_game(live, tmp_path):
    serials = live.serials()
    with micro(live, tmp_path) as api:
        api.put("/consent", json={"consent": True})
        record(api, episode="one", sequence=1, samples=samples(serials[:2]))
        api.process.kill()
    with (
        started([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as game,
        micro(live, tmp_path, "--with-process", game.pid) as api,
    ):
        assert record(api, episode="one", sequence=1, samples=samples(serials[:2]))["repeated"]
        assert not record(api, episode="one", sequence=1, samples=samples(serials[2:4]))["repeated"], "a name reused"
        assert flush(api)
        game.kill()
        assert api.process.wait(120) == 0
    assert live.stored(serials) == list(serials[:4])
    assert not (tmp_path / "api.json").exists()
