import contextlib
import os
import shutil
import sys

import pytest
from click.testing import CliRunner

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.invite import accept_invite, identity, read_invite, write_invite
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.node.cli import cli
from peerloom.node.edge.role import Edge
from peerloom.node.studio import Studio, create_network
from peerloom.node.studio.keyring import root_keys_beside
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.node.studio.project import read_project
from tests.support.projects import STREAMS, write_project

ADDRESS = "/ip4/127.0.0.1/tcp/4710"


@pytest.fixture
def studio(tmp_path):
    with create_network(write_project(tmp_path), tmp_path / "studio") as studio:
        yield studio


def test_keys_are_private_and_a_second_create_keeps_them(studio, tmp_path):
    before = {path: path.read_bytes() for path in Home(studio.home).keys.iterdir()}
    assert len(before) == 4
    assert {path.stat().st_mode & 0o077 for path in before} == {0}
    with pytest.raises(UsageError, match="already belongs"):
        create_network(write_project(tmp_path), studio.home)
    assert {path: path.read_bytes() for path in Home(studio.home).keys.iterdir()} == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_the_project_may_lie_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    folder = tmp_path / os.fsdecode("café".encode("latin-1"))
    folder.mkdir()
    project = write_project(folder)
    with create_network(project, tmp_path / "studio") as studio:
        assert studio.project_file == project.resolve()


def test_an_invite_makes_an_edge_home(studio, tmp_path):
    write_invite(tmp_path / "a.invite", studio.invite("a", "edge", [ADDRESS]))
    for _ in range(2):
        accept_invite(tmp_path / "edge", read_invite(tmp_path / "a.invite"))
    home = Home(tmp_path / "edge")
    assert home.role == "edge"
    assert read_network_file(home.network_file).member(identity(home).public).name == "a"


def test_an_edge_logs_its_revocation(studio, tmp_path, caplog):
    accept_invite(tmp_path / "edge", studio.invite("a", "edge", [ADDRESS]))
    with contextlib.closing(Edge(tmp_path / "edge", Seams())) as edge:
        studio.invite("b")
        assert edge.peer.trust_store.offer(studio.trust_store.current.bundle)
        assert "revoked" not in caplog.text
        studio.revoke("a")
        edge.peer.trust_store.offer(studio.trust_store.current.bundle)
    assert "revoked this edge" in caplog.text


def test_an_invite_never_replaces_a_living_identity(studio, tmp_path):
    accept_invite(tmp_path / "edge", studio.invite("a"))
    with pytest.raises(UsageError, match="already the home of 'a'"):
        accept_invite(tmp_path / "edge", studio.invite("b"))
    with pytest.raises(UsageError, match="studio's home"):
        accept_invite(studio.home, studio.invite("c"))
    studio.revoke("a")
    accept_invite(tmp_path / "edge", again := studio.invite("a"))
    assert identity(Home(tmp_path / "edge")).public == again.key


@pytest.mark.parametrize(("name", "addresses"), [("a", []), ("", []), ("b", [ADDRESS]), ("b" * 129, [])])
def test_a_refused_invite_changes_nothing(studio, name, addresses):
    studio.invite("a", "edge", [ADDRESS])
    before = Home(studio.home).network_file.read_bytes()
    with pytest.raises(UsageError):
        studio.invite(name, "edge", addresses)
    assert Home(studio.home).network_file.read_bytes() == before


def test_two_processes_of_one_home_keep_each_others_changes(studio):
    with Studio(studio.home) as other:
        other.invite("a")
    studio.invite("b")
    assert [edge.name for edge in studio.trust_store.current.edges] == ["a", "b"]


def test_rotation_with_an_offline_root(studio, tmp_path):
    shipped = TrustStore(tmp_path / "game.json", studio.seams.disk, studio.trust_store.current)
    old_release, data_keys = studio.keys.release.public, studio.keys.data
    offline = shutil.move(root_keys_beside(studio.home)[0], tmp_path / "root.key")
    studio.invite("a")  # Daily work needs no root.
    with pytest.raises(UsageError, match="--root-key"):
        studio.rotate_key()
    with pytest.raises(UsageError, match="not this network's current root key"):
        studio.rotate_key(root_file=next(Home(studio.home).keys.glob("release-*")))
    studio.rotate_key(root_file=offline)
    assert shipped.offer(studio.trust_store.current.bundle)
    assert shipped.current.root.release_key == studio.keys.release.public != old_release
    assert shipped.current.member(studio.keys.member.public).role == "trainer"
    assert len(data_keys) == 2


def test_a_root_key_never_enters_the_home_or_replaces_a_file(studio, tmp_path):
    (first,) = root_keys_beside(studio.home)
    assert first.stat().st_mode & 0o077 == 0
    for taken, cause in ((first, "exists already"), (studio.home / "root.key", "inside")):
        with pytest.raises(UsageError, match=cause):
            studio.rotate_key(["root"], new_root_file=taken)
    second = studio.rotate_key(["root"])
    assert set(root_keys_beside(studio.home)) == {first, second}
    second.rename(studio.keyring.path("root", studio.trust_store.current.root.root_key))  # Where 0.2.0 kept it.
    studio.rotate_key()
    assert studio.trust_store.current.root.number == 3


def test_a_local_network_file_follows_the_charter(tmp_path):
    network = LocalNetwork(write_project(tmp_path), tmp_path / "dev", 1, trainer=False)
    network._prepare()
    wider = write_project(tmp_path, STREAMS + 'extra = { dtype = "uint8", default = 3 }')
    result = CliRunner().invoke(cli, ["network", "update", str(wider), "--home", str(network.studio.path)])
    assert result.exit_code == 0, result.output
    assert schema_of(read_network_file(network.network_file)).version == 2


def test_update_adds_and_refuses(studio, tmp_path):
    assert not studio.update(write_project(tmp_path))
    assert studio.update(write_project(tmp_path, STREAMS + 'extra = { dtype = "uint8", default = 3 }'))
    with pytest.raises(UsageError, match="serial"):
        studio.update(write_project(tmp_path, STREAMS.replace("uint32", "bool")))
    assert schema_of(studio.trust_store.current).version == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (STREAMS.replace("[streams.", "[stream."), "streams"),
        (STREAMS.replace("uint32", "unit32"), "uint32"),
        (STREAMS.replace('name = "counting"', ""), "name"),
        (STREAMS + "[", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_project_file_is_explained(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read_project(write_project(tmp_path, text))
