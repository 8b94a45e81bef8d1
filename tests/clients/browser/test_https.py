import pytest

from peerloom.netflow.invite import accept_invite
from peerloom.node.studio import create_network
from peerloom.node.studio.local_network import _free_address
from tests.clients.browser.conftest import PROJECT
from tests.clients.browser.site import Site, run
from tests.netflow.links.web import write_certificate
from tests.support.processes import PEERLOOM, started


@pytest.mark.slow
def test_a_page_on_https_uploads_to_an_edge_that_has_only_a_tls_address(tmp_path):
    chain, key = write_certificate(tmp_path, "localhost")
    (tmp_path / "peerloom.toml").write_text(PROJECT)
    with create_network(tmp_path / "peerloom.toml", tmp_path / "studio") as studio:
        port = _free_address(studio).rpartition("/")[2]
        address = f"/dns/localhost/tcp/{port}/tls/ws/http-path/games%2Fedge"
        accept_invite(tmp_path / "edge", studio.invite("near", "edge", [address]))
    options = ["--listen", f"127.0.0.1:{port}", "--tls-certificate", chain, "--tls-key", key]
    with (
        started([*PEERLOOM, "run", "--home", tmp_path / "edge", *options]),
        Site(tmp_path, tmp_path / "studio" / "network.json", (chain, key)) as site,
    ):
        page = site.open(consent=True)
        assert run(page, "node.episode('play').record({serial: 1}); return node.flush({timeoutS: 60})")
        assert run(page, "return (await node.status()).counters.shards_acknowledged") == 1
