"""Reads a file of labelled prompts, such as `paraphrases.toml`, and says which of them a reader gets right."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

from peerloom.node.models.generators.amounts import amount_phrase
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import Reading
from peerloom.node.models.generators.slots import Slot
from peerloom.simnet.heroes.parts import PARTS
from peerloom.simnet.levels import PROJECT_FILE

HELD_OUT = Path(__file__).with_suffix(".toml")
BLIND = HELD_OUT.with_stem("paraphrases_blind")
HARD = HELD_OUT.with_stem("paraphrases_hard")
FOR_TUNING = HELD_OUT.with_stem("paraphrases_for_tuning")


class PromptedGame(NamedTuple):
    legend: Legend
    groups: tuple[tuple[str, ...], ...]  # The phrases of each property, as the trainer finds them from examples.
    prompts: dict[str, str]  # With their labels.


def load(path: Path) -> tuple[dict[str, PromptedGame], list[str]]:
    """The games, and the unrelated sentences."""
    tables = tomllib.loads(path.read_text())
    unrelated = tables.pop("unrelated")
    return {
        name: (_heroes(table) if name == "heroes" else _game(name, table)) for name, table in tables.items()
    }, unrelated


def _game(name: str, table: dict) -> PromptedGame:
    groups, numbers = tuple(map(tuple, table["properties"])), table.get("numbers", {})
    amounts = (amount_phrase(each, value) for each, (low, high) in numbers.items() for value in range(low, high + 1))
    phrases = (*(phrase for group in groups for phrase in group), *dict.fromkeys(amounts))
    shipped = tomllib.loads(PROJECT_FILE.read_text())["models"]["levels"]["generator"]["synonyms"]
    legend = Legend((1, 1), (".", "#"), (), phrases, shipped if name == "dungeon" else {}, measures=tuple(numbers))
    return PromptedGame(legend, groups, table["prompts"])


def _heroes(table: dict) -> PromptedGame:
    slots = [Slot(name, ("",) * (name != "body") + tuple(parts)) for name, parts in PARTS.items()]
    slots += [Slot(name, low=1, high=10) for name in ("strength", "speed")]
    roles = ("warrior", "mage", "archer", "rogue")
    legend = Legend((1, len(slots)), phrases=(*roles, "weak", "strong", "slow", "fast"), slots=tuple(slots))
    return PromptedGame(legend, (roles,), table["prompts"])


def is_wish(reading: Reading) -> bool:
    return bool(reading.phrases or reading.avoided or reading.slots)


def is_right(game: PromptedGame, reading: Reading, label: str) -> bool:
    """Whether the reading has each of the label's wishes and no other, and reports a problem only where it should."""
    wishes, left = label.split("; "), _allowed(game, reading)
    reported = {"!" if " contradicts " in problem else "?" for problem in reading.problems}
    met = [_takes(game, left, wish) for wish in wishes if wish not in "!?"]
    return all(met) and not left and reported == {"!", "?"} & set(wishes)


def _properties(game: PromptedGame) -> dict[str, set]:
    """The options of each property. A phrase that is in no group is true or None."""
    found = {group[0]: set(group) for group in game.groups}
    for phrase in game.legend.phrases:
        if phrase in game.legend.amounts:
            found.setdefault(game.legend.amounts[phrase][0], set()).add(phrase)
        elif not any(phrase in group for group in game.groups):
            found[phrase] = {phrase, None}
    return found


def _allowed(game: PromptedGame, reading: Reading) -> dict[str, set]:
    """What is left of each property or slot that the reading constrains."""
    allowed = {name: set(values) for name, values in reading.slots.items()}
    for name, options in _properties(game).items():
        if options & {*reading.phrases, *reading.avoided}:
            allowed[name] = (options & set(reading.phrases) or options) - set(reading.avoided)
    return allowed


def _takes(game: PromptedGame, allowed: dict[str, set], wish: str) -> bool:
    """Whether `allowed` has the wish, which is then taken out of it."""
    slots = {slot.name: slot.values for slot in game.legend.slots}
    if match := re.fullmatch(r"(\w+)=(\d*)(\.\.)?(\d*)", wish):
        name, low, is_range, high = match.groups()
        values = {each: value for each, (of, value) in game.legend.amounts.items() if of == name}
        values |= {value: value for value in slots.get(name, ())}
        if is_range:
            return allowed.pop(name, None) == {
                e for e, v in values.items() if int(low or 0) <= v <= float(high or "inf")
            }
        return allowed.pop(name, None) == {int(low) if name in slots else amount_phrase(name, int(low))}
    if match := re.fullmatch(r"(\w+):(-?)(.*)", wish):
        name, is_negated, words = match.groups()
        named = {part for part in slots[name] if set(words.split()) <= set(part.split("_"))} if words else {""}
        others = set(slots[name]) - named
        return allowed.pop(name, None) in ([others, others - {""}] if is_negated else [named])
    phrases = set(wish.removeprefix("-").split("|"))
    name, options = next((name, options) for name, options in _properties(game).items() if phrases <= options)
    found = allowed.pop(name, set())
    return bool(found) and found <= (options - phrases if wish.startswith("-") else phrases)
