import shutil
import subprocess

from tests.support.processes import run_cli
from tests.support.samples import new_studio


def test_a_trainers_unit_may_write_to_the_archive(tmp_path):
    archive = tmp_path / "cold 100%"
    with new_studio(tmp_path) as studio:
        studio.vault.retention.archive(str(archive), [])
    unit = run_cli("service", "--home", studio.home).stdout
    assert f'ReadWritePaths="{studio.home}" "-{archive}%"\n' in unit
    assert "EnvironmentFile=-/etc/peerloom/trainer.env\n" in unit
    if shutil.which("systemd-analyze"):
        (tmp_path / "peerloom.service").write_text(unit)
        verified = subprocess.run(["systemd-analyze", "verify", tmp_path / "peerloom.service"], capture_output=True)
        assert (verified.returncode, verified.stdout + verified.stderr) == (0, b"")
