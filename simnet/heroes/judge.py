"""What goes together on a hero, whether the hero is balanced, and what they are like in words."""

from typing import Any

# For each kind of part: the points that it is worth, and the strength that it needs.
WEAPONS = {
    "": (0, 0), "dagger": (1, 0), "staff": (2, 0), "bow": (3, 2),
    "sword": (3, 4), "spear": (3, 4), "axe": (4, 5), "hammer": (5, 7),
}  # fmt: skip
ARMOUR = {"": (0, 0), "robe": (1, 0), "leather": (2, 0), "chain": (3, 4), "plate": (4, 6)}
TWO_HANDED = ("bow", "staff", "hammer")
ROLES = {"staff": "mage", "bow": "archer", "dagger": "rogue", "": "rogue"}
POINTS = range(15, 19)  # Strength, speed and equipment together.


def judge(hero: dict[str, Any]) -> tuple[bool, list[str], str]:
    weapon, armour, strength, speed = hero["weapon"], hero["armour"].partition("_")[0], hero["strength"], hero["speed"]
    points = strength + speed + WEAPONS[weapon][0] + ARMOUR[armour][0] + bool(hero["shield"])
    faults = {
        "a centaur cannot wear boots": hero["body"].startswith("centaur") and hero["boots"],
        f"a {weapon} leaves no hand for a shield": weapon in TWO_HANDED and hero["shield"],
        "metal armour spoils a staff's magic": weapon == "staff" and armour in ("chain", "plate"),
        "a wizard's hat goes with a robe": hero["hat"].startswith("wizard") and armour != "robe",
        "the equipment is too heavy": strength < max(WEAPONS[weapon][1], ARMOUR[armour][1]),
        "no one is that fast in plate armour": armour == "plate" and speed > 5,
        f"the hero is worth {points} points, not {POINTS[0]} to {POINTS[-1]}": points not in POINTS,
    }
    reason = next((fault for fault, is_true in faults.items() if is_true), "")
    traits = {"weak": strength <= 3, "strong": strength >= 8, "slow": speed <= 3, "fast": speed >= 8}
    return not reason, [ROLES.get(weapon, "warrior"), *(trait for trait in traits if traits[trait])], reason
