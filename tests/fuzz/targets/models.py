"""Releases, and the models that they name."""

import contextlib
import dataclasses
import zlib

import zstandard
from onnx import helper

from peerloom.datavault.artifacts import artifact_of
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.models import VersionStore, apply_update, check_version, encode_snapshot, read_assignments, to_onnx
from peerloom.node.models.generators.attachment import Attachment
from peerloom.node.models.generators.legend import Legend, Trait
from peerloom.node.models.generators.prompts import Lexicon, PromptReader
from peerloom.node.models.generators.slots import Slot
from peerloom.node.models.generators.sprites import SpriteSheet
from peerloom.node.models.graph import check_graph
from peerloom.node.models.store import ASSIGNMENTS_FILE
from peerloom.node.releases.format import Heartbeat, Release, ReleasePlan, Scheduled, Step, Trial, sign
from peerloom.node.releases.protocol import Held, ReleaseUpdate
from peerloom.node.releases.trusted import TrustedReleases
from peerloom.node.sidecar.releases.cohorts import in_cohort
from peerloom.node.sidecar.releases.paths import cheapest_path
from peerloom.trainer.registry.model_log import LogEntry, parse_entry
from peerloom.trainer.registry.rollout.state import ModelReleaseState
from tests.fuzz.target import Target, target, text, written
from tests.fuzz.targets.network import KEYS, TRUST
from tests.node.models import examples
from tests.node.models.test_updates import BASE, DIFF, NEXT, SIGNATURE

_OLD, _NEW = "1" * 64, "2" * 64
_PLAN = ReleasePlan(_OLD, Trial(_NEW, 5.0, bytes(16), bytes(16)), Scheduled(_NEW, 9.0))
_STEPS = Step(None, _OLD, 7, cid_of(b"payload")), Step(_OLD, _NEW, 1, cid_of(b"x"), artifact_of(b"x", bytes(16)))
_SIGNATURES = dict.fromkeys((_OLD, _NEW), SIGNATURE)
RELEASE = Release(epoch=1, number=1, issued_at=1.0, model="bot", plan=_PLAN, signatures=_SIGNATURES, steps=_STEPS)
HEARTBEAT = Heartbeat(epoch=1, number=1, issued_at=1.0, newest={"bot": 1}, charter=(1, 1), lifetime_s=60.0)
LEGEND = Legend((2, 3), (".", "#", "E"), ("E",), ("", "long path"), {"far": "long"}, (Trait("skill", 0, 1, 0.5),))


def _trusted(folder):
    return TrustedReleases(folder / "trusted", TrustStore(folder / "network.json", Seams().disk, TRUST), Seams())


def _use(trusted):
    for release, _ in trusted.releases.values():
        for version in release.plan.versions:
            cheapest_path(release.steps, [_OLD], version)
        if release.plan.trial:
            in_cohort(release.plan.trial, bytes(32))
    return trusted.status(1.0), encode(trusted.updates_since(Held(), 1.0, lambda _: ())), trusted.encoded(1.0)


def _statement(folder, seed):
    def parse(data):
        trusted = _trusted(folder)
        trusted.admit(
            ReleaseUpdate((1, 1), **{seed.purpose: KEYS.release.sign(seed.purpose, TRUST.network, data)}), 0.0
        )
        _use(trusted)

    return Target(parse, [encode(seed)])


@target
def release(folder):
    yield _statement(folder, RELEASE)


@target
def heartbeat(folder):
    yield _statement(folder, HEARTBEAT)


@target
def stored_releases(folder):
    def parse(data):
        written(folder / "trusted", data)
        _use(_trusted(folder))

    trusted, (release, beat) = (
        _trusted(folder),
        (sign(each, KEYS.release, TRUST.network) for each in (RELEASE, HEARTBEAT)),
    )
    trusted.admit(ReleaseUpdate((1, 1), release, (), beat), 0.0)
    yield Target(parse, [trusted.encoded(0.0)], ())


@target
def model_log(_):
    entry = LogEntry(
        bytes(16), "bot", 0.0, "publish", "", 1, 1, ModelReleaseState(_PLAN, (_OLD,), 0.0, "pinned", _STEPS)
    )
    yield Target(lambda data: parse_entry(data).state.plan.versions, [encode(entry)], MalformedError)


@target
def update(_):
    """An input is a payload, or the parts of one with its head not yet compressed."""

    def parse(data):
        with contextlib.suppress(MalformedError):
            head, parts = decode(data, tuple[bytes, list])
            data = DIFF[:1] + encode([*parts[:1], zstandard.compress(head, 1), *parts[1:]])
        assert apply_update(BASE, data).hash in (BASE.hash, NEXT.hash)

    bodies = [decode(payload[1:], list) for payload in (DIFF, encode_snapshot(BASE))]
    seeds = [encode([zstandard.decompress(head), [name, *rest]]) for name, head, *rest in bodies]
    yield Target(parse, [*seeds, DIFF], MalformedError)


@target
def graph(_):
    """Our own reading of ONNX. What passes it must also be whole enough to add the tensors to."""

    def parse(data):
        check_graph(data)
        to_onnx(dataclasses.replace(BASE, graph=data))

    branch = helper.make_graph([helper.make_node("Constant", [], ["y"], value_float=1.0)], "branch", [], [])
    nested = examples.onnx_model([helper.make_node("If", ["x"], ["y"], then_branch=branch)], {}, {}, {"w": [1.0]})
    yield Target(parse, [examples.mlp().graph, nested.SerializeToString()], MalformedError)


@target
def version(_):
    """All of a version but its tensors, through the checks and into ONNX Runtime."""
    good = examples.mlp()
    kinds = tuple[bytes, type(SIGNATURE), dict[str, bytes], dict[str, tuple[float, float]]]

    def parse(data):
        graph, signature, probes, ranges = decode(data, kinds)
        check_version(dataclasses.replace(good, graph=graph, signature=signature, probes=probes, ranges=ranges))

    yield Target(parse, [encode([good.graph, good.signature, good.probes, {"x": (0.0, 1.0)}])], MalformedError)


@target
def stored_version(folder):
    store = VersionStore(folder)
    store.put(BASE)
    [path] = folder.glob("*.version")
    whole = path.read_bytes()
    end = 4 + int.from_bytes(whole[:4], "little")

    def parse(data):
        with contextlib.suppress(MalformedError):
            header, tensors = decode(data, tuple[bytes, bytes])
            data = len(header).to_bytes(4, "little") + header + bytes(-(4 + len(header)) % 64) + tensors
        path.write_bytes(data)
        assert store.get(BASE.hash).hash == BASE.hash

    yield Target(parse, [whole, encode([whole[4:end], whole[end + -end % 64 :]])], MalformedError)


@target
def assignments(folder):
    examples.assign(folder, NEXT, BASE, unit=b"unit")
    path = folder / ASSIGNMENTS_FILE
    yield Target(lambda data: read_assignments(written(path, data).parent), [path.read_bytes()], MalformedError)


@target
def legend(_):
    def parse(data):
        parsed = Legend.parse(data)
        PromptReader(parsed).read("a far path")
        return parsed.context({}), parsed.piece_numbers

    yield Target(parse, [LEGEND.encode().strip()])


@target
def kept_cells(_):
    def parse(data):
        keep = text(data)
        with contextlib.suppress(MalformedError):
            keep = decode(data, list)
        assert LEGEND.start(keep).shape == LEGEND.shape

    yield Target(parse, [b".#?\nE??", encode([[0, 1, -1], [2, -1, -1]]), encode([".#?", "E??"])], UsageError)


@target
def prompt(_):
    phrases = ("long path", "many enemies", "no keys", "easy")
    synonyms = {"monsters": "enemies", "lots of": "many", "simple": "easy"}
    slots = (Slot("weapon", ("", "long_bow", "axe")), Slot("speed", low=1, high=9))
    reader = PromptReader(Legend((1, 2), phrases=phrases, synonyms=synonyms, slots=slots))

    def parse(data):
        assert set(reader.read(text(data)).phrases) <= set(phrases)

    yield Target(
        parse,
        [b"The path is long, with lots of monsters and no keys; don't be simple", b"a bow or speed 2-4"],
        UsageError,
    )


@target
def attachment(_):
    def parse(data):
        sprites = Attachment.parse(data).sprites
        return sprites and sprites.draw({"hat": "cap"})

    sheet = SpriteSheet(1, 2, {"hat": {"cap": zlib.compress(bytes(range(8)))}})
    yield Target(parse, [Attachment(Lexicon({"ogre": "monster"}, (("a", "b"),)), sheet).encode().strip()])
