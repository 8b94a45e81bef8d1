"""What releases do for builds that cannot follow, and how those builds are counted."""

import msgspec
import numpy as np
import trio

from peerloom.netflow.signing import unverified_payload
from peerloom.node.models import ModelLoader
from peerloom.node.models.checks import with_probes
from peerloom.trainer.export.lifting import rename
from peerloom.trainer.export.onnx_files import from_model
from peerloom.trainer.registry import Terms
from tests.support.networks import until
from tests.support.releasing import linear, linear_onnx, open_world, weight

X = np.eye(16, dtype=np.float32)[0]


def renamed(seed, *names):
    model = linear_onnx(weight(seed))
    rename(model.graph, {"y": names[0]})
    for name in names[1:]:
        model.graph.node.add(op_type="Identity", input=[names[0]], output=[name])
        model.graph.output.add(name=name, type=model.graph.output[0].type)
    return with_probes(from_model(model, {}))[0]


def as_0_2_0_reads(world, model="bot"):
    """That version reads `plan`, demands a signature for exactly its versions, and skips other keys."""
    release = msgspec.msgpack.decode(unverified_payload(world.envelope(model)))
    plan = release["plan"]
    named = [plan["stable"], *(plan[key]["version"] for key in ("trial", "scheduled") if plan[key]), *plan["earlier"]]
    assert set(release["signatures"]) == set(named)
    return named


async def test_a_renamed_output_reaches_new_builds_alone_and_publish_says_so(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        old = await world.submit(linear(0))
        device = await world.device()
        await device.comes_to_run(old.version)
        loader = ModelLoader(device.home / "models")
        model = loader.model("bot")
        for seed in (1, 2):
            new = await world.submit(renamed(seed, "logits"))
            await device.comes_to_run(new.version)
            loader.refresh()
            assert np.array_equal(model(x=X)["y"], weight(0)[0])
            assert as_0_2_0_reads(world) == [old.version]
            (sentence,) = new.state["left_behind"]
            assert f"{old.version[:12]} will not follow, since there is no output 'y'. They keep" in sentence
        assert ModelLoader(device.home / "models", "new build").model("bot").version == new.version

        mended = await world.submit(linear(3))
        assert as_0_2_0_reads(world) == [mended.version]
        wider = await world.submit(linear(4, name="wider"))
        assert "needs the input 'wider'" in wider.state["left_behind"][0]
        assert as_0_2_0_reads(world) == [wider.version, mended.version]


async def test_0_2_0_sees_added_outputs_and_rollbacks_but_no_trial_or_schedule_that_breaks_it(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        first = (await world.submit(linear(0), "judged")).version
        added = await world.submit(renamed(1, "y", "value"), "judged", Terms(everyone=True))
        assert (as_0_2_0_reads(world, "judged")[0], added.state["left_behind"]) == (added.version, [])
        await world.order("rollback", "judged")
        assert as_0_2_0_reads(world, "judged") == [first]
        trial = await world.submit(renamed(2, "logits"), "judged", Terms())
        later = await world.submit(renamed(3, "logits"), "judged", Terms(at=world.studio.seams.now() + 60))
        assert later.state["hidden_from_0_2_0"] == [trial.version, later.version]
        assert as_0_2_0_reads(world, "judged") == [first]


async def test_adoption_counts_what_each_game_runs(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        first = (await world.submit(linear(0))).version
        second = (await world.submit(linear(1))).version
        devices = {name: await world.device(name) for name in ("follows", "holds", "on-fallback", "never-opened")}
        shelves = {name: ModelLoader(device.home / "models") for name, device in devices.items()}
        for device in devices.values():
            await device.comes_to_run(second)
        shelves["follows"].model("bot")
        with shelves["holds"].model("bot").hold():
            await world.order("rollback", "bot")
            for name, device in devices.items():
                await device.comes_to_run(first)
                shelves[name].refresh()
            shelves["on-fallback"].model("bot", lambda **_: None)(other=1)
            for name, device in devices.items():
                device.part.report_running(shelves[name].status())
        await until(lambda: world.registry.status()["bot"]["adoption"] == {first: 1, second: 1})
        await trio.sleep(30)
        assert world.registry.status()["bot"]["adoption"] == {first: 1, second: 1}


async def test_the_log_names_the_version_that_each_order_was_about(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        first, second = [(await world.submit(linear(seed), "judged", Terms())).version for seed in range(2)]
        third = (await world.submit(linear(2), "judged", Terms(register_only=True))).version
        await world.order("promote", "judged")
        await world.order("schedule", "judged", third, world.studio.seams.now() + 3600)
        await world.order("rollback", "judged")
        await world.order("pin", "judged")
        assert [(entry["action"], entry["version"]) for entry in reversed(world.registry.log("judged"))] == [
            ("publish", first),
            ("publish", second),
            ("register", third),
            ("promote", second),
            ("schedule", third),
            ("rollback", second),
            ("pin", first),
        ]
