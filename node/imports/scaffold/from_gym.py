"""A draft from a Gymnasium environment's spaces."""

import contextlib
import importlib
import sys

from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports.scaffold.draft import Draft

# These register their environments when imported, and people seldom write them in front of an id.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


def gym_draft(env_id: str, stream_name: str) -> Draft:
    import gymnasium

    from peerloom.node.gym.spaces import ACTION, OBSERVATION, stream_of

    sys.path.append("")  # An id such as "mygame:Maze-v0" names a module, which may be in the working directory.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for prefix, package in _PACKAGES.items():
                if env_id.startswith(prefix):
                    importlib.import_module(package)
            with gymnasium.make(env_id) as env:
                stream = stream_of(env, stream_name)
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"cannot make the environment {env_id!r}: {error}") from error
    numeric = [field.name for field in stream.fields if not field.is_text]
    inputs, targets = ([name for name in numeric if name.startswith(part)] for part in (OBSERVATION, ACTION))
    return Draft(stream, inputs, targets)
