import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.node.studio.project import read_project
from tests.support.live_ops import ITEMS, ROUNDS, STYLES

NEXT = ITEMS.format(classes="")


@pytest.mark.parametrize(
    ("project", "message"),
    [
        (NEXT + 'inputs = ["hours"]', "inputs has no effect on the recommendation task"),
        (NEXT + "training.width = 8", "width has no effect"),
        (NEXT + 'weight = "item"', "'item' is named twice"),
        (NEXT + 'weight = "minutes"', "the weight 'minutes' is not one of"),
        (NEXT.replace('target = "item"', 'target = "hours"'), "an item is a whole number"),
        (NEXT.replace('target = "item"', 'target = ["item", "hours"]'), "takes one target"),
        (NEXT.replace('"int64"', '"int64", shape = [2]'), "one number for each sample"),
        (NEXT.replace("\nitem =", "\nitems =").replace('target = "item"', 'target = "items"'), "rename the field"),
        (STYLES + 'weight = "enemy"', 'weight is only for task = "recommendation"'),
        (STYLES.replace('"int8"', '"int8", shape = [600]'), "the limit is 1,024"),
        (ROUNDS + "difficulty.settings = [1, 40]", "cannot hold the setting 40"),
        (ROUNDS + "difficulty.settings = [1, 1.5]", "cannot hold the setting 1.5"),
        (ROUNDS + "difficulty.settings = [1, 1]", "different values"),
        (ROUNDS.replace(", classes = 40", ""), "difficulty.settings must list"),
        (ROUNDS + 'difficulty.result = "aim"', "must be a bool"),
        (ROUNDS + "difficulty.goal = 65", "goal"),
        (ROUNDS.replace("propensity =", "odds ="), "difficulty.propensity, 'propensity' is not one of"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_is_named(tmp_path, project, message):
    (tmp_path / "peerloom.toml").write_text(project)
    with pytest.raises(UsageError, match=message):
        read_project(tmp_path / "peerloom.toml")
