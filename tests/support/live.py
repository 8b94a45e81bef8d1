"""A real network on loopback, read and published to as the studio."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from peerloom.node.cli.common import with_studio
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.export import from_onnx
from peerloom.trainer.publishing import publish_candidate
from peerloom.trainer.registry import Terms
from tests.node.rig import PROJECT

_SERIALS = itertools.count(10**6, 10**6)


class Live(LocalNetwork):
    def __init__(self, folder, project=PROJECT, edges=1, trainer=False):
        (folder / "peerloom.toml").write_text(project)
        super().__init__(folder / "peerloom.toml", folder / "dev", edges, trainer=trainer)
        self.model_file = folder / "model.onnx"

    @staticmethod
    def serials():
        """Numbers that no other test records."""
        first = next(_SERIALS)
        return range(first, first + 10**6)

    def publish(self, name, weights, takes="pair", gives="scaled"):
        """Release a model that multiplies its input by `weights`, and return its hash."""
        ports = [helper.make_tensor_value_info(port, TensorProto.FLOAT, ["batch", 2]) for port in (takes, gives)]
        constants = [numpy_helper.from_array(np.array(weights, np.float32), "weights")]
        graph = helper.make_graph([helper.make_node("Mul", [takes, "weights"], [gives])], name, *zip(ports), constants)
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), self.model_file)
        return self.release(name, from_onnx(self.model_file))

    def release(self, name, version):
        candidate = Candidate(version, None, {}, {}, "")
        assert publish_candidate(self.studio.path, name, candidate, Terms(everyone=True)).released
        return candidate.version.hash

    def episodes(self, stream):
        async def read(studio, peer):
            await studio.vault.sync(peer)
            studio.catalog.refresh()
            return list(studio.catalog.episodes(stream))

        return with_studio(self.studio.path, read)

    def stored(self, serials):
        """Those of these serials that the network holds, with any that it holds twice."""
        return sorted(
            n for episode in self.episodes("steps") for n in episode.columns["serial"].tolist() if n in serials
        )
