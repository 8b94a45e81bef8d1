"""ONNX Runtime, set up to live inside a game: no telemetry, one thread, no files, and no GIL held while it loads."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from peerloom.node.models.graph import INLINE_BYTES_MAX, with_tensors
from peerloom.node.models.inputs import convert_columns
from peerloom.node.models.version import Array, Arrays, BadModelError, Version


@functools.cache
def onnx_runtime() -> Any:
    """The onnxruntime module. Nothing else may import it, since it reads its telemetry setting as it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For a game that loaded it before we could set the variable.
    return onnxruntime


class Session:
    """A version, loaded. Any number of threads may run it at once, each on its own core."""

    def __init__(self, version: Version, threads: int = 1) -> None:
        self.signature = version.signature
        self.output_names = [port.name for port in version.signature.outputs]
        self.attachment = version.tensors.get("module.attachment")  # A generator's lexicon and sprites.
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4  # Errors are raised, and need not be printed too.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Behind check_graph, a second guard: files are looked for under a path that can hold none.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        # Weights inside the model's bytes would be parsed with the GIL held. These are copied without it.
        large = {name: np.ascontiguousarray(t) for name, t in version.tensors.items() if t.nbytes > INLINE_BYTES_MAX}
        values = [runtime.OrtValue.ortvalue_from_numpy(tensor) for tensor in large.values()]
        try:
            if large:
                options.add_external_initializers(list(large), values)
            self.loaded = runtime.InferenceSession(
                with_tensors(version, INLINE_BYTES_MAX), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise BadModelError(f"ONNX Runtime cannot load the model: {error}") from error
        self.run: Callable[[Sequence[str], Arrays, None], list[Array]] = self.loaded.run

    def bind(self, feed: Arrays) -> Callable[[], Sequence[Array]]:
        """A function that runs one sample on whatever `feed` then holds. Its next call may overwrite its results.

        They are the signature's `answer_outputs`. Where every shape is fixed, the arrays are bound once, which saves a
        few microseconds on every call.
        """
        ports = self.signature.answer_outputs
        names = [port.name for port in ports]
        if any(-1 in port.shape for port in (*self.signature.inputs, *ports)):
            return functools.partial(self.run, names, feed, None)
        results = [np.zeros((1, *port.shape), port.dtype) for port in ports]
        binding, run = self.loaded.io_binding(), self.loaded.run_with_iobinding
        for name, array in feed.items():
            binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        for name, array in zip(names, results, strict=True):
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return lambda: run(binding) or results

    def run_batch(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Every output, for inputs whose first axis counts samples. Carried state that is not given starts at zero."""
        return self.run_feed(convert_columns(self.signature, inputs))

    def run_feed(self, feed: Arrays) -> dict[str, Array]:
        """As `run_batch`, for exactly the inputs that the graph takes."""
        count = len(next(iter(feed.values())))
        if count == 0:
            return {p.name: np.zeros((0, *(max(n, 0) for n in p.shape)), p.dtype) for p in self.signature.outputs}
        try:
            if self.signature.batched:
                results = self.run(self.output_names, feed, None)
            else:
                rows = ({name: column[row : row + 1] for name, column in feed.items()} for row in range(count))
                answers = [self.run(self.output_names, row, None) for row in rows]
                results = [np.concatenate(parts) for parts in zip(*answers, strict=True)]
        except Exception as error:
            raise BadModelError(f"inference failed: {error}") from error
        return dict(zip(self.output_names, results, strict=True))
