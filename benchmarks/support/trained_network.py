"""A real edge, trainer and game, to which episodes are added in batches."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from peerloom.node import MicroNode
from peerloom.node.models import Model
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.node.studio.project import read_project
from tests.support.live_training import is_done, released, wait_for_training
from tests.support.processes import wait_for
from tests.support.training import Played


@contextlib.contextmanager
def trained_network(project: str) -> Iterator[tuple[LocalNetwork, Callable[[Sequence[Played]], Model]]]:
    """Also gives a function that records episodes, and returns the project's model once it has learned from them."""
    with tempfile.TemporaryDirectory() as name:
        folder, total = Path(name), 0
        (folder / "peerloom.toml").write_text(project)
        ((model_name, spec),) = read_project(folder / "peerloom.toml").models.items()
        with (
            LocalNetwork(folder / "peerloom.toml", folder, 1) as network,
            MicroNode(network.network_file, folder / "game", consent=True) as node,
        ):

            def learn(episodes: Sequence[Played]) -> Model:
                nonlocal total
                for columns, _ in episodes:
                    with node.episode(spec.stream) as episode:
                        episode.record_batch(**columns)
                    total += len(next(iter(columns.values())))
                assert node.flush(timeout=240)
                wait_for_training(
                    network.studio,
                    model_name,
                    lambda now: is_done(now) and now["samples"] + now["held_out_samples"] == total,
                )
                model, final = node.model(model_name), released(network.studio, model_name).hash
                wait_for(lambda: model.version == final)
                return model

            yield network, learn
