"""A draft from the spaces of a Gymnasium or PettingZoo environment."""

import contextlib
import dataclasses
import importlib
import importlib.util
import re
import sys
from typing import Any

from peerloom.datavault.schema import Stream
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports.scaffold.draft import Draft

# These register their environments when imported, and people seldom write them in front of an id.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


def gym_draft(env_id: str, stream_name: str) -> Draft:
    import gymnasium

    from peerloom.node.gym.spaces import stream_of, streams_of

    sys.path.append("")  # An id such as "mygame:Maze-v0" names a module, which may be in the working directory.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for prefix, package in _PACKAGES.items():
                if env_id.startswith(prefix):
                    importlib.import_module(package)
            try:
                env, is_multi_agent = gymnasium.make(env_id), False
            except gymnasium.error.UnregisteredEnv:
                if (env := _pettingzoo_env(env_id)) is None:
                    raise
                is_multi_agent = True
            with contextlib.closing(env):
                streams = streams_of(env, stream_name) if is_multi_agent else [stream_of(env, stream_name)]
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"cannot make the environment {env_id!r}: {error}") from error
    first, *others = map(_draft, streams)
    return dataclasses.replace(first, others=others)


def _pettingzoo_env(env_id: str) -> Any:
    """By its id in PettingZoo's registry, or by a module that has `env()` or `parallel_env()`. Else None."""
    if importlib.util.find_spec("pettingzoo") is None:
        return None
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport, PettingZooRegistryError

    for kind in ("aec", "parallel"):
        try:
            return pettingzoo.make(kind, env_id.rpartition(":")[2])  # Gymnasium has imported what is before a colon.
        except FailedToImport as error:
            raise ImportError(str(error)) from error
        except PettingZooRegistryError:
            continue
    if re.fullmatch(r"\w+(\.\w+)*", env_id) and importlib.util.find_spec(env_id.partition(".")[0]):
        module = importlib.import_module(env_id)
        if callable(make := getattr(module, "env", None) or getattr(module, "parallel_env", None)):
            return make()
    return None


def _draft(stream: Stream) -> Draft:
    from peerloom.node.gym.spaces import ACTION, OBSERVATION

    numeric = [field.name for field in stream.fields if not field.is_text]
    inputs, targets = ([name for name in numeric if name.split(".")[0] == part] for part in (OBSERVATION, ACTION))
    return Draft(stream, inputs, targets)
