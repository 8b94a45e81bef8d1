"""Full and read-only disks, in a mount namespace of the test's own."""

import subprocess
import sys

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def with_mounts(mounts, *command):
    """A command that runs another after some `mount` commands. It skips the test where that cannot be done."""
    trial = [*_UNSHARE, "mount", "-t", "tmpfs", "none", "/mnt"]
    if sys.platform != "linux" or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")
    return [*_UNSHARE, "sh", "-c", f'{mounts} && exec "$@"', "sh", *map(str, command)]
