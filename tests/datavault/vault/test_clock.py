import contextlib

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.mirror import StudioVault
from peerloom.datavault.mirror.clock import CONFIRM_S, DAY_S, GAP_MAX_S, ClockState
from tests.support.vaults import datas, lone_studio, make_shards, open_vaults

YEAR_S = 365 * DAY_S


class Machine:
    """A studio whose wall clock is off by `error_s`, and whose trainer starts anew for each `run`."""

    def __init__(self, folder, keep_days):
        self.time, self.error_s = 1.8e9, 0.0
        self._folder, self._parts = folder, lone_studio(folder, keep_days=keep_days)
        self._parts[2].now = lambda: self.time + self.error_s

    def open(self):
        return contextlib.closing(StudioVault(self._folder / "vault", *self._parts))

    def add(self, seed=0):
        with self.open() as vault:
            vault.add_shards(datas(make_shards(1, seed=seed)))

    def run(self, seconds):
        """Returns how many shards are past the policy afterwards."""
        with self.open() as vault:
            for step_s in (1, seconds / 2, seconds / 2):
                self.time += step_s
                vault.mirror.clock.advance(step_s)
            return len(vault.retention.overdue())


@pytest.mark.parametrize("error_s", [YEAR_S, -YEAR_S, -1.8e9])
def test_a_wrong_minute_makes_no_shard_go_early_or_stay_for_ever(tmp_path, error_s):
    machine = Machine(tmp_path, keep_days=1)
    machine.add()
    machine.error_s = error_s
    machine.add(seed=1)
    assert machine.run(60) == 0
    machine.error_s = 0
    assert machine.run(60) == machine.run(0.9 * DAY_S) == 0
    assert machine.run(0.2 * DAY_S) == 2


def test_a_shard_that_came_while_the_clock_was_behind_is_not_aged_by_the_stop_before(tmp_path):
    machine = Machine(tmp_path, keep_days=1)
    machine.run(60)
    machine.time += 5 * DAY_S
    machine.error_s = -YEAR_S
    machine.add()
    machine.error_s = 0
    assert machine.run(0.9 * DAY_S) == 0
    assert machine.run(0.2 * DAY_S) == 1


def test_time_in_which_the_trainer_was_stopped_counts_once_the_clock_has_held(tmp_path):
    machine = Machine(tmp_path, keep_days=2)
    machine.add()
    machine.time += 3 * DAY_S
    machine.add(seed=1)
    assert machine.run(CONFIRM_S / 2) == 0
    assert machine.run(CONFIRM_S / 2) == 1


@pytest.mark.parametrize(("before_s", "after_s"), [(0, YEAR_S), (-YEAR_S, 0)])
def test_a_clock_that_stays_wrong_costs_at_most_a_week(tmp_path, before_s, after_s):
    machine = Machine(tmp_path, keep_days=90)
    machine.error_s = before_s
    machine.add()
    machine.error_s = after_s
    assert machine.run(82 * DAY_S) == 0
    assert machine.run(8 * DAY_S) == 1


@given(st.lists(st.tuples(st.floats(-1e9, 1e9), st.floats(1, 2 * CONFIRM_S)), max_size=20))
def test_time_never_goes_back_and_gains_only_after_hours_of_running(steps):
    state, ran_s = ClockState(0.0, 0.0), 0.0
    for wall, step_s in steps:
        state.advance(step_s, wall)
        ran_s += step_s
        assert ran_s - 1e-3 <= state.counted <= ran_s + GAP_MAX_S * (ran_s // CONFIRM_S) + 1e-3


async def test_the_trainer_ages_shards_by_its_own_running_time(tmp_path, autojump_clock, monkeypatch):
    shards = make_shards(3)
    async with open_vaults(tmp_path, 1, keep_days=200 / DAY_S) as vaults:
        net, studio = vaults.net, vaults.studio()
        studio.named = set
        studio.add_shards(datas(shards))
        ahead = net.trainer.seams.now() + YEAR_S
        monkeypatch.setattr(net.trainer.seams, "now", lambda: ahead)
        net.start_soon(net.trainer, studio.follow, net.trainer)
        await trio.sleep(130)
        assert vaults.copies(shards) == {1}
        await trio.sleep(140)
        assert vaults.copies(shards) == {0}
