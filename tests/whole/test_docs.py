import re

import click
import pytest

from tests.manual import REFERENCE, ROOT, contexts, reference


def test_the_command_reference_is_current():
    assert REFERENCE.read_text() == reference(), "run: python -m tests.manual"


def test_every_command_has_an_example():
    example = re.compile(r"Examples?:\n +\S*peerloom")
    assert [each.command_path for each in contexts() if not example.search(each.get_help())] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"]\(([^)#:\s]+)(?:#[^)]*)?\)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    listed = {link for page, link in links if page == ROOT / "README.md"}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= listed


def test_the_design_names_files_that_exist():
    paths = re.findall(
        r"`((?:netflow|datavault|node|trainer|simnet|tests)/[\w/.]*)`", (ROOT / "docs/design.md").read_text()
    )
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_no_ranged_option_takes_nan():
    ranges = [param.type for each in contexts() for param in each.command.params]
    ranges = [kind for kind in ranges if isinstance(kind, click.FloatRange)]
    assert ranges
    for kind in ranges:
        with pytest.raises(click.BadParameter, match="not a number"):
            kind.convert("nan", None, None)
