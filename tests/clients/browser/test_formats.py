"""What the package reads and writes for itself, against Python's code on the same inputs."""

import base64
import itertools
import random
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.rows import _is_misspelling
from peerloom.datavault.shard import transforms
from peerloom.node.models import Port, Signature, Version, encode_snapshot
from peerloom.node.models.graph import ELEMENT_TYPES
from peerloom.node.models.updates.deltas import Delta, Levels, add_delta, factor_shapes
from peerloom.node.models.updates.payload import encode_update
from tests.clients.browser.site import PACKAGE, built, run
from tests.node.models.test_updates import BASE, GOLDEN, NEXT, version
from tests.support.browser import browser_page

INTERNALS = """
export { applyUpdate } from "./src/worker/releases/payload.ts";
export { hashOf } from "./src/worker/releases/version.ts";
export { columnOf } from "./src/worker/uploads/columns.ts";
export { isMisspelling } from "./src/recording/spelling.ts";
export const bytes = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));
"""


@pytest.fixture(scope="module")
def bundle():
    built()
    command = [PACKAGE / "node_modules" / ".bin" / "esbuild", "--bundle", "--global-name=inner"]
    return subprocess.run(command, cwd=PACKAGE, input=INTERNALS, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def page(bundle):
    with browser_page() as page:
        page.add_script_tag(content=bundle)
        yield page


def text(data):
    return base64.b64encode(data).decode()


def random_change(rng, tensor):
    def steps(length, low, high):
        return rng.integers(low, high + 1, length, np.int8).tobytes() if rng.random() < 0.7 else b""

    rows, columns = factor_shapes(Delta(0, b"", b"", b""), tensor.shape)[0]
    rank = int(rng.integers(0, rows * columns // (rows + columns) + 1))
    weights = rng.integers(0, 9, rank, np.int8).tobytes()
    delta = Delta(
        int(rng.integers(-900, -600)) + (0 if rank else 400), steps(rows, -8, 8), steps(columns, -8, 8), weights
    )
    shapes = factor_shapes(delta, tensor.shape)
    levels = [Levels(int(rng.integers(32)), int(rng.integers(3)), steps(a, -9, 9), steps(b, -9, 9)) for a, b in shapes]
    factors = [rng.normal(0, rng.choice([0.3, 5, 7000]), shape).round().clip(-32767, 32767) for shape in shapes]
    return replace(delta, levels=tuple(levels)), [factor.astype(np.int16) for factor in factors]


def random_chain(seed):
    """A snapshot and two diffs, with each codec, and the hashes that they lead to."""
    rng = np.random.default_rng(seed)

    def shape():
        return tuple(rng.integers(1, 14, rng.integers(0, 4)))

    def noise(dtype, shape):
        data = rng.integers(0, 2 if dtype == "bool" else 256, np.dtype(dtype).itemsize * int(np.prod(shape)), np.uint8)
        return data.view(dtype).reshape(shape)

    lossy = {f"lossy {kind}": np.asarray(rng.normal(size=shape()), kind) for kind in ("float16", "float32", "float64")}
    held = version(**lossy, **{kind: noise(kind, shape()) for kind in ELEMENT_TYPES}, empty=np.zeros((0, 3)))
    payloads, hashes = [encode_snapshot(held)], [held.hash]
    for _ in range(2):
        changes = {name: random_change(rng, held.tensors[name]) for name in lossy}
        tensors = {name: add_delta(held.tensors[name], *change) for name, change in changes.items()}
        tensors |= {kind: noise(kind, held.tensors[kind].shape) for kind in ELEMENT_TYPES if rng.random() < 0.7}
        base, held = held, version(**held.tensors | tensors)
        payloads.append(encode_update(base, held, changes))
        hashes.append(held.hash)
    return payloads, hashes


def test_payloads_rebuild_bit_for_bit(page):
    ports = tuple(Port(name, "float32", (2,)) for name in ("x", "9", "1"))  # JavaScript sorts keys that are numbers.
    numbered = Version(b"graph", {}, Signature(ports, ports, {"9": "9", "1": "1"}))
    chains = [
        ([(GOLDEN / name).read_bytes() for name in ("snapshot", "diff")], [BASE.hash, NEXT.hash]),
        ([encode_snapshot(numbered)], [numbered.hash]),
        *map(random_chain, range(40)),
    ]
    script = """return argument.map(payloads => {
        let version;
        return payloads.map(payload => inner.hashOf(version = inner.applyUpdate(version, inner.bytes(payload))));
    })"""
    assert run(page, script, [list(map(text, payloads)) for payloads, _ in chains]) == [each[1] for each in chains]


def test_each_transform_that_it_picks_reverts(page):
    rng, cases = np.random.default_rng(0), []
    for dtype, shape, style in itertools.product(("uint8", "int16", "float32", "uint64"), ((), (3,), (40,)), range(4)):
        field = Field("x", dtype, shape)
        steps = rng.integers(0, [2, 256, 3, 2][style], (300, *shape)) * (rng.random((300, *shape)) < 0.3 + style % 3)
        values = (steps.cumsum(axis=0) * 37 if style > 1 else steps) + rng.integers(0, 200, shape) * (style % 2)
        cases.append((field, (values / 7 if dtype == "float32" else values).astype(dtype)))
    flips = (rng.random((300, 500)) < 0.1).astype(np.uint8) * 85
    cases.append((Field("x", "uint8", (500,)), np.bitwise_xor.accumulate(flips) ^ rng.integers(0, 256, 500, np.uint8)))
    script = """return Promise.all(argument.map(async ([field, size, rows]) => {
        const {transform, data} = await inner.columnOf(field, inner.bytes(rows), size);
        return [transform, btoa(Array.from(data, byte => String.fromCharCode(byte)).join(""))];
    }))"""
    found = run(page, script, [[{"dtype": field.dtype}, field.size, text(rows.tobytes())] for field, rows in cases])
    for (field, rows), (transform, data) in zip(cases, found, strict=True):
        stored = np.frombuffer(base64.b64decode(data), np.uint8).copy()
        assert transforms.revert(transform, field, len(rows), stored).tobytes() == rows.tobytes()
    assert {transform & 3 for transform, _ in found} == {0, 1, 2}
    assert {transform & 12 for transform, _ in found} == {0, 4, 8}


def test_it_takes_the_same_names_for_misspellings(page):
    rng, names = random.Random(0), ["reward", "pos_x", "slot1", "velocityX", "hp", "größe", "observation.image"]
    pairs = list(itertools.product(names, names))
    for name in names * 100:
        typed = list(name)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(name))
            typed[place : place + rng.randint(0, 1)] = rng.choices("aersz_Y2", k=rng.randint(0, 1))
        pairs.append(("".join(typed), name))
    found = run(page, "return argument.map(pair => inner.isMisspelling(...pair))", pairs)
    assert found == [_is_misspelling(*pair) for pair in pairs]
    assert 100 < sum(found) < len(found) - 100
