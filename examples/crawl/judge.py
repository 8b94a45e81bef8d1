"""What goes together on a character made of Crawl's tiles, and whether it is balanced. It reads the parts' names."""

import re

TWO_HANDED = "great|giant|bow|arbalest|halberd|glaive|scythe|quarterstaff|battleaxe|executioner|triple|pike"
METAL = "plate|chain|metal|dragonarm|armour"
POINTS = range(14, 19)  # Strength, speed and equipment together.


def judge(hero: dict) -> tuple[bool, list[str], str]:
    def has(slot: str, pattern: str) -> bool:
        return bool(re.search(pattern, hero[slot]))

    is_two_handed, is_metal, is_armed = has("hand1", TWO_HANDED), has("body", METAL), bool(hero["hand1"])
    strength, speed = hero["strength"], hero["speed"]
    points = strength + speed + 2 * is_armed + 2 * is_two_handed + 3 * is_metal + has("hand2", "shield|buckler")
    faults = {
        "this body has no legs to dress": has("base", "centaur|naga|octopode") and (hero["boots"] or hero["legs"]),
        "a two-handed weapon leaves no hand free": is_two_handed and hero["hand2"],
        "nothing fits over horns": has("base", "minotaur") and hero["head"],
        "scales grow no hair": has("base", "draconian|octopode|gargoyle") and (hero["hair"] or hero["beard"]),
        "metal armour is too heavy": is_metal and strength < 6,
        f"it is worth {points} points, not {POINTS[0]} to {POINTS[-1]}": points not in POINTS,
    }
    reason = next((fault for fault, is_true in faults.items() if is_true), "")
    traits = {"weak": strength <= 3, "strong": strength >= 8, "slow": speed <= 3, "fast": speed >= 8}
    return not reason, [trait for trait in traits if traits[trait]], reason
