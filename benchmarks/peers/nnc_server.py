"""Codes weight differences with nncodec. Reads one JSON request a line, and answers each with one line."""

import json
import sys
import types

import numpy as np

# The package imports torch and TensorFlow for its model loaders, which coding plain arrays does not use.
framework = sys.modules["nncodec.framework"] = types.ModuleType("nncodec.framework")
framework.tensorflow_model = framework.pytorch_model = framework.use_case_init = None

from nncodec import nnc  # noqa: E402

for line in sys.stdin:
    request = json.loads(line)
    settings = request["settings"]
    if settings["row_skipping"]:  # A tool of the profile for differences, which keeps a record on each side.
        settings["compress_differences"] = True
    histories = [{"parameters": {}, "put_node_depth": {}, "device_id": 0, "parameter_id": {}} for _ in range(2)]
    ours, theirs = ({"approx_param_base": each} if settings["row_skipping"] else {} for each in histories)
    stream = nnc.compress(
        dict(np.load(request["file"])), bitstream_path=None, return_bitstream=True, **settings, **ours
    )
    size = len(stream)
    np.savez(request["file"], **nnc.decompress(stream, **theirs))
    print(json.dumps({"bytes": size}), flush=True)
