"""Coverage-guided fuzzing with atheris: `python -m tests.fuzz FOLDER [TARGET...] [--seconds N]`.

Each target gets that much processor time in a process of its own. A later run in the same folder goes on from the
inputs found so far. A crash does not end the search: one input for each place of failure is left in `crashes/`.
"""

import collections
import hashlib
import logging
import os
import random
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris
import click

from tests.fuzz.mutation import mutate

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with atheris.instrument_imports(include=["peerloom"]):
    import peerloom.datavault.tables.minari.reading  # noqa: F401 (the product loads it on use)
    import tests.fuzz.targets  # noqa: F401
    from tests.fuzz.target import TARGETS

# Few changes at a time, and no shrinking: either would leave most inputs at the decoder's first check.
OPTIONS = ("-mutate_depth=2", "-reduce_inputs=0", "-max_len=16384", "-len_control=0", "-timeout=60")


def mixed_mutation(data, size_max, seed):
    rng = random.Random(seed)
    return mutate(data, rng)[:size_max] if rng.random() < 0.75 else atheris.Mutate(data, size_max)


def search(name, folder, seconds):
    """Ends the process. libFuzzer has no other way to stop on a condition."""
    corpus, counts, places = folder / "corpus" / name, collections.Counter(), set()
    corpus.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(dir=folder)
    opened = TARGETS[name](Path(scratch.name))
    target, deadline = opened.__enter__(), time.process_time() + seconds
    for seed in target.seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def attempt(data):
        counts["inputs"] += 1
        try:
            counts["accepted"] += target.attempt(data)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "-packages" not in frame.filename]
            if (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in places:
                places.add(place)
                (folder / "crashes" / f"{name}-{hashlib.sha1(data).hexdigest()[:8]}").write_bytes(data)
                traceback.print_exc()
        if time.process_time() > deadline:
            opened.__exit__(None, None, None)
            scratch.cleanup()
            print(f"finished: {counts['inputs']} inputs, {counts['accepted']} accepted", file=sys.stderr, flush=True)
            os._exit(bool(places))

    options = [*OPTIONS, f"-artifact_prefix={folder / 'crashes' / name}-"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], attempt, custom_mutator=mixed_mutation)
    atheris.Fuzz()


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=10.0, show_default=True)
def main(folder, names, seconds):
    (folder / "crashes").mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    failed = False
    for name in names or TARGETS:
        log = folder / f"{name}.log"
        if not (child := os.fork()):  # Instrumenting the imports takes longer than a short search.
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
            search(name, folder, seconds)
        status, report = os.waitpid(child, 0)[1], log.read_text(errors="replace")
        branches = re.findall(r"cov: (\d+)", report) or ["?"]
        counts = "".join(re.findall(r"finished: (.*)", report)) or "stopped"
        click.echo(
            f"{name}: {counts}; branches {branches[0]} -> {branches[-1]}" + f"; CRASHED, see {log}" * bool(status)
        )
        failed |= bool(status)
    sys.exit(failed)


if __name__ == "__main__":
    main(prog_name="python -m tests.fuzz")
