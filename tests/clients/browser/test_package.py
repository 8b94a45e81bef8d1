"""The package as it is shipped."""

import gzip
import json
import re

from tests.clients.browser.site import PACKAGE, built, npm


def test_it_passes_its_linter_and_type_check():
    built()
    npm("run", "check")


def test_it_is_at_most_200_kb_gzipped_and_names_what_it_bundles():
    assert len(gzip.compress((built() / "peerloom.js").read_bytes())) <= 200_000
    licences = dict(re.findall(r"^== (\S+) \S+ \((.*)\)$", (built() / "NOTICES.txt").read_text(), re.MULTILINE))
    assert "libp2p" in licences
    assert not any("GPL" in licence for licence in licences.values())


def test_its_lock_file_names_no_registry():
    packages = json.loads((PACKAGE / "package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []
