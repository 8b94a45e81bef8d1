"""A one-edge network of real processes, with no trainer, to which a benchmark publishes its own models."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from peerloom.node.studio.local_network import LocalNetwork


@contextmanager
def network_for(models: Iterable[str]) -> Iterator[tuple[LocalNetwork, Path]]:
    """The network, and a folder for other files."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tables = "".join(f"[models.{model}]\n" for model in models)
        (folder / "peerloom.toml").write_text(
            f'name = "bench"\n[streams.play.fields]\nx = {{ dtype = "bool" }}\n{tables}'
        )
        with LocalNetwork(folder / "peerloom.toml", folder / "network", edges=1, trainer=False) as network:
            yield network, folder


def publish_file(network: LocalNetwork, model: str, file: Path, *options: object) -> None:
    command = ["model", "publish", model, file, "--home", network.studio.path, *options]
    subprocess.run([Path(sys.executable).with_name("peerloom"), *map(str, command)], check=True, stdout=sys.stderr)
