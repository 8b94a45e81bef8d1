"""The conformance suite on the C library built for Windows, with a Windows sidecar, under Wine."""

import shutil
import subprocess

import pytest

from tests.clients.c_build import C, compile_c
from tests.clients.lines import LineDriver
from tests.clients.runner import CASES
from tests.support import wine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# The library runs `PROGRAM native-sidecar`. With Python as the program, that names this script in the working folder.
SIDECAR_SCRIPT = "from peerloom.node.daemon.native.sidecar import main\nmain()\n"
# Under qemu, Wine does not pass the working folder on.
ENTER_FOLDER = """
#include <direct.h>
#include <stdlib.h>
__attribute__((constructor)) static void enter(void) { _chdir(getenv("START_IN")); }
"""


@pytest.fixture(scope="module")
def driver_exe(tmp_path_factory):
    if missing := [tool for tool in wine.TOOLS if shutil.which(tool) is None]:
        pytest.skip(f"there is no {', '.join(missing)}")
    (enter := tmp_path_factory.mktemp("windows") / "enter.c").write_text(ENTER_FOLDER)
    sources = [C / "test" / "driver.c", C / "peerloom.c", enter]
    with wine.running():
        yield compile_c("driver.exe", sources, ("-O2",), "x86_64-w64-mingw32-gcc")


@pytest.mark.parametrize("case", CASES)
def test_the_windows_build_conforms(game, driver_exe, tmp_path, case):
    (tmp_path / "native-sidecar").write_text(SIDECAR_SCRIPT)

    class Driver(LineDriver):
        def __init__(self, network_file, home, build):
            super().__init__(wine.windows_path(network_file), wine.windows_path(home), build)
            self.arguments[-1] = wine.windows_path(wine.PYTHON)

        def command(self):
            settings = [f"{name}={value}" for name, value in wine.environment().items()]
            return ["env", "-i", f"START_IN={wine.windows_path(tmp_path)}", *settings, *wine.command(driver_exe)]

    def kill_sidecar():
        command = wine.command("taskkill", "/F", "/PID", runner.status()["sidecar_pid"])
        subprocess.run(command, env=wine.environment(), check=True)

    runner = game(Driver)
    runner.do_kill_sidecar = kill_sidecar
    runner.play(CASES[case]["steps"])
