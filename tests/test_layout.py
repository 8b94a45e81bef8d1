"""Rules of the code's layout that import-linter cannot state."""

import ast
import re
from collections import defaultdict

from tests.support.environments import ROOT

PACKAGES = ("netflow", "datavault", "node", "trainer", "simnet")
SOURCE = [path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]


def test_no_public_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in SOURCE:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(path.relative_to(ROOT)))
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_tests_and_benchmarks_share_only_the_support_folder():
    def importers(folder, pattern):
        return [path for path in (ROOT / folder).rglob("*.py") if re.search(pattern, path.read_text(), re.MULTILINE)]

    assert importers("tests", r"^\s*(from|import) benchmarks") == []
    assert importers("benchmarks", r"^\s*(from|import) tests(?!\.support)") == []
