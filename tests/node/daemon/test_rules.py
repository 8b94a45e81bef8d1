import json
import logging
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.settings import settings_options
from peerloom.node.daemon.operating.doctor import check_clock
from peerloom.node.daemon.operating.logs import Formatter, without_addresses
from peerloom.node.daemon.settings import load_settings
from peerloom.trainer.data.drift import shift


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    home, seen = Home(tmp_path), []
    home.settings_file.write_text("quota_gb = 1\nupload_mbit = 1\ndownload_mbit = 8")
    command = click.command()(settings_options(lambda overrides: seen.append(load_settings(home, overrides))))
    environment = {"PEERLOOM_QUOTA_GB": "2", "PEERLOOM_UPLOAD_MBIT": "16", "PEERLOOM_LISTEN": "[::]:1 0.0.0.0:1"}
    CliRunner().invoke(command, ["--quota-gb", "3"], env=environment, catch_exceptions=False)
    assert seen[0].quota_bytes == 3 * 10**9
    assert (seen[0].limits.upload_bytes_per_s, seen[0].limits.download_bytes_per_s) == (2 * 10**6, 10**6)
    assert seen[0].listen == ("[::]:1", "0.0.0.0:1")
    assert "PEERLOOM_QUOTA_GB" in CliRunner().invoke(command, env={"PEERLOOM_QUOTA_GB": "lots"}).output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("qouta_gb = 1", "did you mean 'quota_gb'"),
        ("quota_gb = -1", "quota_gb"),
        ('announce = ["0.0.0.0:4710"]', "announce: nobody can dial"),
        ('metrics = "9471"', "metrics: '9471' is not an address"),
        ('log_level = "warn"', "log_level.*'warning'"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, line, cause):
    Home(tmp_path).settings_file.write_text(line)
    with pytest.raises(UsageError, match=f"node.toml: .*{cause}"):
        load_settings(Home(tmp_path))


@given(
    st.ip_addresses(), st.sampled_from(["{}", "peer /ip6/{}/tcp/1", "('{}', 80)", "[{}]:80", "at {}.", "{}:4001: no"])
)
def test_no_address_survives_in_a_foreign_message(address, form):
    assert "[address]" in without_addresses(form.format(address))
    assert str(address) not in without_addresses(form.format(address))


def test_a_log_entry_is_one_line_of_json_with_a_clean_traceback():
    try:
        raise OSError("203.0.113.9 hung up at 12:30:45")
    except OSError:
        record = logging.LogRecord("libp2p", logging.ERROR, "", 0, "from %s\nforged", ("203.0.113.9",), sys.exc_info())
    line = Formatter(as_json=True).format(record)
    assert "\n" not in line
    assert "203.0.113.9" not in line
    assert json.loads(line)["traceback"].endswith("[address] hung up at 12:30:45")


def test_one_wrong_clock_among_the_edges_blames_nobody():
    assert check_clock(1000, [1001, 999, 9000]).result == "ok"
    assert check_clock(1000, [8200, 8200, 1000])[1:3] == ("failed", "7,200 s behind the edges")


def test_drift_is_in_standard_deviations():
    earlier, recent = np.random.default_rng(1).normal(size=(2, 20_000, 3)) * [1, 100, 0]
    assert shift(earlier, recent) < 0.05
    assert shift(earlier, recent + np.array([2, 200, 0])) == pytest.approx(2, abs=0.05)
    assert shift(np.zeros((5, 1)), np.ones((5, 1))) == 10
