"""Segments: raids fall into play styles, and a device asks which is its player's.

Afterwards, `peerloom model segments style --home dev/studio` describes them.
"""

import numpy as np
from common import open_node, trained

STYLES = {
    "brawler": ([0.8, 0.1, 0.1], 2, 0.1),
    "sniper": ([0.1, 0.8, 0.1], 12, 0.3),
    "thief": ([0.6, 0.3, 0.1], 5, 0.8),
}
rng = np.random.default_rng(0)


def raid(style):
    weapons, distance, stealth = STYLES[style]
    return {
        "weapon": rng.choice(3, 50, p=weapons),
        "range": rng.gamma(4, distance / 4, 50),
        "hidden": rng.random(50) < stealth,
    }


with open_node() as node:
    for style in rng.choice(list(STYLES), 400):
        with node.episode("raids") as episode:
            episode.record_batch(**raid(style))

    trained(node, "style")
    segments = node.model("style", fallback=lambda **_: {"segment": -1})
    for style in STYLES:
        player = segments.for_player(style)  # Three people share this device.
        player.remember_batch(**raid(style))
        print(f"The {style} is in segment {player()['segment']}")
