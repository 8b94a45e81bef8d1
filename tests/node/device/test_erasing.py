from peerloom.node import MicroNode
from peerloom.node.device.players import knows_player
from peerloom.node.home import Home
from tests.samples import new_studio


def test_a_player_is_known_from_play_that_is_not_sealed_yet(tmp_path):
    home = Home(tmp_path / "game")
    assert not knows_player(home.path, "Ada")
    with new_studio(tmp_path) as studio, MicroNode(Home(studio.home).network_file, home.path, consent=True) as node:
        with node.episode("play", "Ada") as episode:
            episode.record(x=1)
        assert knows_player(home.path, "Ada")
        assert not knows_player(home.path, "ada")
        node.close(timeout=0)
