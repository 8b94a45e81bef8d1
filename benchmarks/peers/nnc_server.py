"""Codes weight differences with nncodec. Reads one JSON request a line, and answers each with one line."""

import collections
import json
import sys
import types

import numpy as np

# The package imports torch and TensorFlow for its model loaders, which coding plain arrays does not use.
framework = sys.modules["nncodec.framework"] = types.ModuleType("nncodec.framework")
framework.tensorflow_model = framework.pytorch_model = framework.use_case_init = None

from nncodec import nnc  # noqa: E402


def new_history():
    """What the profile for differences keeps on each side."""
    return {"parameters": {}, "put_node_depth": {}, "device_id": 0, "parameter_id": {}}


def compress(differences, settings, **more):
    return nnc.compress(differences, bitstream_path=None, return_bitstream=True, **settings, **more)


histories = collections.defaultdict(new_history)
for line in sys.stdin:
    request = json.loads(line)
    settings, differences = request["settings"], dict(np.load(request["file"]))
    if request["chain"]:  # Only the size, with the chain's last difference as a context for the entropy coder.
        temporal = {"approx_param_base": histories[request["chain"]], "update_base_param": True, "tca": True}
        size = len(compress(differences, settings, compress_differences=True, **temporal))
    else:
        skips = settings["row_skipping"]
        stream = compress(
            differences, settings, compress_differences=skips, approx_param_base=new_history() if skips else None
        )
        size = len(stream)
        np.savez(request["file"], **nnc.decompress(stream, approx_param_base=new_history() if skips else None))
    print(json.dumps({"bytes": size}), flush=True)
