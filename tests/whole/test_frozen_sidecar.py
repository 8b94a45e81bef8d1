"""The sidecar that a game ships: what it holds, what it loads, and each way in which a game starts it."""

from importlib.metadata import distribution
from pathlib import Path

import httpx
import psutil
import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from peerloom.node.cli.shipping import contents
from peerloom.node.cli.shipping.freezing import build, oldest_glibc
from peerloom.node.cli.shipping.notices import notices
from peerloom.node.http.dashboard.access import dashboard_link
from tests.node.rig import steps
from tests.support.live import Live
from tests.support.local_api import client
from tests.support.processes import started, wait_for


def test_a_device_starts_without_all_that_the_build_leaves_out_and_without_onnx_runtime():
    assert {"libp2p", "zeroconf", "fastecdsa", "torch", "pyarrow", "readline"} <= set(contents.excluded_modules())
    loaded = contents.loaded_modules()
    assert "trio" in loaded
    assert "onnxruntime" not in loaded


def test_the_notices_hold_each_licence_whole_and_refuse_the_gpl_and_the_unknown():
    text = notices(contents.libraries().values(), [Path("libssl.so.3")])
    for part in ("\ntrio ", "Permission is hereby granted", "OpenBLAS", "PYTHON SOFTWARE FOUNDATION", "\nOpenSSL."):
        assert part in text
    with pytest.raises(UsageError, match=r"zeroconf .* is under the LGPL"):
        notices([distribution("zeroconf")], [])
    with pytest.raises(UsageError, match=r"libreadline\.so\.8, whose licence is not known"):
        notices([], [Path("libreadline.so.8")])


def test_the_oldest_glibc_is_the_newest_that_a_program_asks_for(tmp_path):
    (tmp_path / "library").write_bytes(b"\x7fELF\0GLIBC_2.4\0GLIBC_2.28\0GLIBC_2.2.5\0GLIBCXX_3.4.30\0")
    (tmp_path / "text").write_bytes(b"\0GLIBC_2.99\0")
    assert oldest_glibc(tmp_path.iterdir()) == "2.28"


def test_a_build_replaces_no_folder_but_an_earlier_build(tmp_path):
    (tmp_path / "peerloom-micro" / "saves").mkdir(parents=True)
    with pytest.raises(UsageError, match="not an earlier build"):
        build(tmp_path)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("live")) as network:
        yield network


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_is_a_python_game_s_sidecar_and_never_loads_onnx_runtime(frozen, live, tmp_path):
    serials, version = live.serials(), live.publish("echo", [2, 3])
    with MicroNode(live.network_file, tmp_path, consent=True, sidecar=frozen) as node:
        wait_for(lambda: node.model("echo").version == version)
        steps(node.episode("steps"), serials[:3])
        assert node.flush(120)
        sidecar = psutil.Process(node.status()["sidecar"]["pid"])
        assert not [part.path for part in sidecar.memory_maps() if "onnxruntime" in part.path]
        assert not sidecar.children()
        assert live.stored(serials) == list(serials[:3])
        assert node.forget(timeout=120)
    assert live.stored(serials) == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_is_the_http_daemon_and_needs_no_python(frozen, live, tmp_path):
    version = live.publish("echo", [4, 5])
    command = [frozen, "--network", live.network_file, "--home", tmp_path, "--dashboard-port", 0]
    with started(command, env={"PATH": ""}):
        wait_for(Home(tmp_path).dashboard_file.exists)
        with client(tmp_path) as api:
            assert api.get("/openapi.json").json()["openapi"] == "3.1.0"

            def infer():
                return api.post("/models/echo/infer", json={"inputs": {"pair": [1, 1]}}).json()

            wait_for(lambda: infer().get("version") == version)
            assert infer()["outputs"] == {"scaled": [4, 5]}
        page = httpx.URL(dashboard_link(Home(tmp_path)))
        assert "<script" in httpx.get(page, trust_env=False, follow_redirects=True).text
