"""kill -9 of an edge or the trainer while samples flow. The game and its sidecar are killed in tests/node."""

from peerloom.node import MicroNode
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import cli_json, export, wait_for
from tests.support.projects import WITH_MODEL, play, write_project


def test_no_sample_is_lost_or_doubled_and_the_model_returns(tmp_path):
    with LocalNetwork(write_project(tmp_path, WITH_MODEL), tmp_path / "dev") as network:
        with MicroNode(network.network_file, home=tmp_path / "game", consent=True) as node:
            judge = node.model("judge")
            recorded = 0
            for victim in (*network.edges, network.studio):
                play(node, range(recorded, recorded + 500))
                node.flush(timeout=0)  # Starts the uploads that the kill cuts into.
                network.processes[victim.path.name].kill()
                network.processes[victim.path.name].communicate()
                assert not cli_json("status", "--home", victim.path)["running"]
                play(node, range(recorded + 500, recorded + 1000))
                recorded += 1000
                assert node.flush(timeout=120), "two edges are a quorum"
                network.start(victim)
            wait_for(
                lambda: judge.version and judge(pair=[90, 10])["above"] == 1 and judge(pair=[10, 90])["above"] == 0
            )
        assert sorted(row["serial"] for row in export(network.studio.path, "steps")) == list(range(recorded))

        with MicroNode(network.network_file, home=tmp_path / "late joiner") as node:
            assert node.model("judge").wait(timeout=120)

    with MicroNode(network.network_file, home=tmp_path / "game") as offline:
        assert offline.model("judge")(pair=[90, 10])["above"] == 1
