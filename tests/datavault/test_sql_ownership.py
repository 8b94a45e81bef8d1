"""Each table of an edge's or a mirror's index is written in one module, and only table owners hold SQL."""

import re
from collections import defaultdict
from pathlib import Path

import peerloom.datavault

ROOT = Path(peerloom.datavault.__file__).parent
WRITE = re.compile(r"\b(?:INTO|(?<!DO )UPDATE|DELETE FROM) ([a-z_]+)")
MIGRATIONS = re.compile(r"^\w+_MIGRATIONS = \(.*?^\)", re.M | re.S)


def test_each_table_is_written_by_one_module():
    writers, readers = defaultdict(set), set()
    for path in (path for part in ("store", "edge", "mirror") for path in (ROOT / part).rglob("*.py")):
        text, name = MIGRATIONS.sub("", path.read_text()), path.relative_to(ROOT).as_posix()
        if name != "store/schema.py":
            readers.update([name] if "SELECT" in text else [])
            for table in WRITE.findall(text):
                writers[table].add(name)
    shared = {table: names for table, names in writers.items() if len(names) > 1}
    assert shared == {"copies": {"edge/journal.py", "edge/replicas.py"}}  # Each has its own columns.
    assert readers <= set().union(*writers.values())
