"""A game that quits in the middle of a large model."""

from tests.support.networks import until
from tests.support.releasing import linear, open_world


async def test_a_download_goes_on_after_a_restart_and_leaves_nothing_behind(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1) as world:
        released = await world.submit(linear(0, 1100))
        device = await world.device("quitter")
        models = device.home / "models"
        await until(lambda: len(list(models.glob("*.chunk"))) >= 3)
        await device.stop()
        damaged, *sound = sorted(models.glob("*.chunk"))
        damaged.write_bytes(b"cut short")
        (models / ".killed.part").write_bytes(b"half a version")
        (models / "00.chunk").write_bytes(b"of a release that has been replaced")

        device, written = await world.device("quitter"), []
        write = device.peer.seams.disk.write
        device.peer.seams.disk.write = lambda path, *data, **how: (written.append(path), write(path, *data, **how))
        await device.comes_to_run(released.version)
        assert damaged in written
        assert not set(sound) & set(written)
        await until(lambda: not any(path.suffix in (".chunk", ".part") for path in models.iterdir()))
