"""Cooks beside the clone of the training players. `kitchen.py` comes from the data's folder."""

from kitchen import Kitchen

STEPS = 400


def practise(node, seed):
    ally, partner, kitchen, seat = node.model("ally"), node.model("partner"), Kitchen(), seed % 2
    episode = node.episode("play")
    for _ in range(STEPS):
        view = kitchen.view(seat)
        ours, theirs = ally.act(**view)["action"], partner.act(**kitchen.view(1 - seat))["action"]
        episode.record(**view, action=ours, reward=kitchen.step((theirs, ours) if seat else (ours, theirs)))
    episode.end(truncated=True, final=kitchen.view(seat))
