"""What is particular to a browser. The conformance suite has what all clients share."""

import hashlib
import json
import random
import shutil
import time

import pytest
from playwright.sync_api import Error

from peerloom.datavault.exchange.methods import PUT, Receipts
from peerloom.datavault.exchange.receipts import sign_receipt
from peerloom.datavault.exchange.tickets import issue_ticket
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.signing import SigningKey
from tests.clients.browser.conftest import PROJECT
from tests.clients.browser.site import run, status, until

FLUSH = "return node.flush({timeoutS: 120})"
FORGET = "return node.forget({timeoutS: 120})"


def record(page, *serials, end=False):
    script = """window.episode ??= node.episode("play");
        const kept = argument.serials.map(serial => episode.record({serial}));
        if (argument.end) window.episode = episode.end();
        await node.saved();
        return kept.every(Boolean);"""
    return run(page, script, {"serials": serials, "end": end})


def stored(world):
    return sorted((episode.columns["serial"].tolist(), episode.end) for episode in world.episodes("play"))


def test_tabs_share_one_outbox_and_what_a_closed_tab_left_is_sent_once(site, world):
    one, other = site.open(consent=True), site.open()
    assert run(one, "return node.erasureCode()") == run(other, "return node.erasureCode()")
    with world.stopped():
        assert record(one, 1, 2)
        assert record(other, 10)
        assert not run(one, "return node.flush({timeoutS: 0})")
        assert "cannot connect" in until(one, "(await node.status()).device.problem")
        run(one, "episode.record({serial: 3}); location = 'about:blank'")  # With no wait for the write.
        one.wait_for_url("about:blank")
        one.close()
    third = site.open()
    for page in (other, third):
        run(page, "window.flushed = node.flush({timeoutS: 120})")
    assert [run(page, "return flushed") for page in (other, third)] == [True, True]
    assert stored(world) == [([1, 2, 3], "abandoned"), ([10], None)]
    assert sum(status(page)["counters"].get("shards_acknowledged", 0) for page in (other, third)) == 1
    assert status(third)["device"] == {"spoolBytes": 0, "outboxShards": 0, "erasing": False, "problem": None}

    run(other, "episode.outcome({won: true})")
    assert record(other, 11)
    assert run(third, FORGET)
    assert record(other, 12)
    run(third, "node.consent = false")
    until(other, "!node.consent")
    assert not record(other, 13)
    assert not run(other, FLUSH)
    assert not run(site.open(), "return node.consent")
    run(other, "node.consent = true")
    assert run(other, FLUSH)
    assert stored(world) == [([12], "truncated")]


def test_a_shard_stays_until_two_edges_have_signed_for_it(site, world):
    stranger = SigningKey.generate(random.Random(0))
    sent = set()
    for edge in world.edges:

        async def put(caller, request):
            trust, cids = world.studio.trust_store.current, [cid_of(blob) for blob in request.blobs]
            sent.update(cids)
            genuine = sign_receipt(world.edges[0].peer.signing_key, trust, cids)
            forged = genuine.replace(world.edges[0].peer.key, world.edges[1].peer.key)
            return Receipts((genuine, genuine, sign_receipt(stranger, trust, cids), forged))

        edge.peer.serve(PUT, put)
    page = site.open(consent=True)
    record(page, 1, 2, end=True)
    assert not run(page, "return node.flush({timeoutS: 0})")
    assert "fewer than 2 edges" in until(page, "(await node.status()).device.problem")
    assert status(page)["device"]["outboxShards"] == 1
    site.kill()
    with world.stopped():
        pass
    assert run(site.open(), FLUSH)
    assert stored(world) == [([1, 2], "terminated")]
    assert len(sent) == 1


def test_values_as_javascript_has_them(site, world):
    page = site.open(consent=True)
    refusals = run(
        page,
        """const episode = node.episode("kinds"), grid = Float64Array.of(5, 6, 7, 8);
        episode.record({big: -(2n ** 63n), grid, who: "ada", at: new Date(1700000039e3), note: undefined});
        grid.fill(0);
        const ada = new TextEncoder().encode("ada");
        episode.record({grid: [Int8Array.of(1, 1), [true, 2n]], who: ada, at: "2024-03-31 18:30"});
        episode.outcome({rival: "ada"});
        const refusals = [
            {big: 2 ** 53}, {grid: [1, 2, 3, 4]}, {grid: [[1, 2], [3]]}, {grid: [[1, 2], [3, [4]]]}, {note: null},
            {note: "\\ud800"}, {at: Date.now()}, {at: "2024-02-30"}, {at: new Date(NaN)}, {who: {}},
        ].map(sample => {
            try { episode.recordBatch([{}, sample]); } catch (error) { return [error.name, error.field, error.row]; }
        });
        episode.end({final: {who: "ada", at: 119}});
        return refusals;""",
    )
    fields = ["big", "grid", "grid", "grid", "note", "note", "at", "at", "at", "who"]
    assert refusals == [["FieldError", field, 1] for field in fields]
    for call in ("forget('ada')", "forget({name: 'ada'})", "forget({player: undefined})", "consent = 'false'"):
        with pytest.raises(Error, match="UsageError"):
            run(page, f"await (node.{call})")
    assert run(page, FLUSH)
    (episode,) = world.episodes("kinds")
    assert episode.columns["big"].tolist() == [-(2**63), 2**63 - 1]
    assert episode.columns["grid"].tolist() == [[[5, 6], [7, 8]], [[1, 1], [1, 2]]]
    assert [*episode.columns["at"], episode.final["at"]] == [1699999980, 1711909800, 60]
    (pseudonym,) = {*episode.columns["who"], episode.final["who"].item(), episode.outcome["rival"].item()}
    assert len(pseudonym) == 16
    assert pseudonym != hashlib.sha256(b"ada").hexdigest()[:16]


NOISE = """window.frames_ ??= node.episode("frames");
    const kept = [];
    for (let count = 0; count < argument; count++) {
        const pixels = crypto.getRandomValues(new Uint8Array(2 ** 16));
        pixels[0] = window.serial = (window.serial ?? -1) + 1;
        kept.push(frames_.record({pixels}));
    }
    return [kept.filter(Boolean).length, await node.saved()];"""


def frames(world):
    return sorted((each.columns["pixels"][:, 0, 0].tolist(), each.end) for each in world.episodes("frames"))


@pytest.mark.slow
def test_a_full_spool_cuts_the_episode_and_a_backlog_is_split_into_shards(site, world):
    page = site.open(consent=True, spoolBytes=5 * 2**20)
    kept, _ = run(page, NOISE, 90)
    assert 64 < kept < 90
    assert status(page)["capture"]["dropped"] == {"spool_full": 90 - kept}
    assert run(page, FLUSH)
    assert run(page, NOISE, 1) == [1, True]
    assert run(page, FLUSH)
    assert frames(world) == [(list(range(kept)), "truncated"), ([90], None)]
    assert status(page)["counters"]["shards_acknowledged"] == 3


def test_storage_that_fills_up_offline_drops_samples_leaves_no_gap_and_is_still_sent(site, world):
    page = site.tab()
    quota = page.context.new_cdp_session(page)
    quota.send("Storage.overrideQuotaForOrigin", {"origin": site.url, "quotaSize": 2 * 2**20})
    with world.stopped():
        site.open(page, consent=True)
        assert not run(page, "return node.flush({timeoutS: 0})")
        kept = next(count for count in range(40) if run(page, NOISE, 1) != [1, True])
        assert run(page, NOISE, 1)[0] == 0
    assert run(page, "return node.flush({timeoutS: 30})"), status(page)["device"]
    assert run(page, NOISE, 1) == [1, True]
    assert run(page, FLUSH)
    assert status(page)["capture"]["dropped"] == {"disk_full": 2}
    assert frames(world) == [(list(range(kept)), "truncated"), ([kept + 2], None)]


@pytest.mark.slow
def test_a_restored_profile_erases_what_was_sent_since_and_learns_of_erasures(site, world, tmp_path):
    def back_up():
        site.quit()
        shutil.copytree(site.profile, tmp_path / "backup")

    def restore():
        site.quit()
        shutil.rmtree(site.profile)
        shutil.copytree(tmp_path / "backup", site.profile)
        return site.open()

    record(site.open(consent=True), 1, end=True)
    back_up()
    page = site.open()
    for serial in (2, 3):
        record(page, serial, end=True)
        assert run(page, FLUSH)
    assert len(stored(world)) == 3
    assert run(restore(), FORGET)
    assert stored(world) == []

    page = restore()  # It holds sample 1 again, and counts its tags from 0.
    record(page, 4, end=True)
    assert run(page, FLUSH)
    assert stored(world) == [([4], "terminated")]
    assert status(page)["counters"]["erased_by_another_copy"] == 1


@pytest.mark.slow
def test_an_old_network_file_learns_the_new_data_key_and_that_it_needs_a_ticket(site, world):
    async def change():
        (world.folder / "peerloom.toml").write_text(PROJECT + "[vault]\nrequire_tickets = true")
        world.studio.update(world.folder / "peerloom.toml")
        world.studio.rotate_key(["data"])
        await world.trainer.peer.refresh_trust()

    world.do(change)
    del world.studio.keys.data[:-1]
    page = site.open(consent=True)
    record(page, 1, end=True)
    assert not run(page, "return node.flush({timeoutS: 0})")
    assert "ticket" in until(page, "(await node.status()).device.problem")
    ticket = issue_ticket(world.studio.keys.member, world.studio.trust_store.current.network, time.time() + 3600)
    run(page, "node.setTicket(argument)", ticket.decode())
    assert run(page, FLUSH)
    assert stored(world) == [([1], "terminated")]


@pytest.mark.slow
def test_a_page_that_cannot_open_a_node_is_told_why(site):
    network = json.loads((site.folder / "network.json").read_text())
    network["bundle"]["charter"] = network["bundle"]["roots"][0]
    page = site.open()
    for source, problem in (("/absent.json", "404"), ("/blank.html", "cannot read"), (network, "not signed by")):
        with pytest.raises(Error, match=problem):
            run(page, "await peerloom.MicroNode.open(argument)", source)

    (site.folder / "strict.html").write_text(
        '<meta http-equiv="content-security-policy" content="worker-src \'self\'">'
    )
    with pytest.raises(Error, match="worker-src blob:"):
        site.open(site.tab("/strict.html"))
    (site.folder / "worker.js").write_text(run(page, "return peerloom.workerSource"))
    page = site.open(site.tab("/strict.html"), consent=True, worker="/worker.js")
    assert record(page, 1)
    assert run(page, FLUSH)
