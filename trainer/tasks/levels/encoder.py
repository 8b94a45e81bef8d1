"""A pretrained sentence encoder, run with ONNX Runtime at the studio. No device ever holds it."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs

from peerloom.netflow.base.disk import Disk
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.session import onnx_runtime

FILES = ("tokenizer.json", "onnx/model.onnx")
WORDS_MAX = 30_000
_BATCH_SIZE = 256


class SentenceEncoder:
    """`source` is a folder, relative to the project's, or else the name of a model on Hugging Face."""

    def __init__(self, source: str, project_folder: Path) -> None:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # The library reads it as it loads.
        import huggingface_hub
        import tokenizers

        is_folder = (folder := project_folder / source).is_dir()
        vocabulary, model = (
            folder / name if is_folder else Path(huggingface_hub.hf_hub_download(source, name)) for name in FILES
        )
        self._tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary)).compile()
        options = onnx_runtime().SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnx_runtime().InferenceSession(model, options, ["CPUExecutionProvider"])
        with model.open("rb") as weights:
            self._digest = hashlib.file_digest(weights, lambda: hashlib.sha256(vocabulary.read_bytes())).hexdigest()

    def encode(self, texts: Sequence[str]) -> Array:
        """A unit vector for each text: the mean of its tokens'."""
        tokens = [self._tokenizer.encode(text, padding=None).ids for text in texts]
        lengths = np.array([len(each) for each in tokens])
        vectors: dict[int, Array] = {}
        for length in np.unique(lengths):  # Texts of one length need no padding.
            places = np.flatnonzero(lengths == length)
            for batch in np.split(places, range(_BATCH_SIZE, len(places), _BATCH_SIZE)):
                ids = np.array([tokens[place] for place in batch], np.int64)
                feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
                taken = {port.name: feed[port.name] for port in self._session.get_inputs()}
                vectors.update(zip(batch, self._session.run(None, taken)[0].mean(axis=1), strict=True))
        stacked = np.array([vectors[place] for place in range(len(texts))])
        return np.asarray(stacked / np.linalg.norm(stacked, axis=1, keepdims=True))

    def dictionary(self) -> tuple[list[str], Array]:
        """The whole words that the encoder knows, and their vectors. They are encoded once, and kept in a cache."""
        ids = self._tokenizer.get_vocab()
        words = [
            each for each in sorted(ids, key=ids.__getitem__) if len(each) > 2 and each.isalpha() and each.isascii()
        ]
        words = words[:WORDS_MAX]
        path = platformdirs.user_cache_path("peerloom", appauthor=False) / "encoders" / f"{self._digest[:16]}.npy"
        if not path.exists():
            np.save(saved := io.BytesIO(), self.encode(words).astype(np.float16))
            path.parent.mkdir(parents=True, exist_ok=True)
            Disk().write(path, saved.getvalue())
        return words, np.load(path).astype(np.float32)
