"""Finds out from the judge's verdicts what the flood fill needs to know of a game.

The landmarks are the pieces, and then the rarest tiles. A tile can be walked on if the paths and regions that follow
from that explain the verdicts better, by linear regression. So no project declares that grass is open and water is not.
"""

import numpy as np
import torch

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, Array
from peerloom.trainer.tasks.levels.features import Features, Measures

GAIN_MIN = 0.01  # The share of the error that a change must remove. Without it, chance would decide for some tiles.
_SWEEPS = 2
_CELLS_AT_ONCE = 20_000
_RIDGE = 1.0


@torch.no_grad()
def survey(features: Features, legend: Legend, examples: Array, judged: Array) -> None:
    """Set up `features`. `judged` has levels of every verdict. A later survey starts from what the last one found."""
    is_first, tiles = not features.landmarks.any(), len(legend.tiles)
    amounts = np.bincount(examples["grid"].ravel(), minlength=tiles) / len(examples)
    kinds = sorted(range(GROUND + 1, tiles), key=lambda n: (n not in legend.piece_numbers, not amounts[n], amounts[n]))
    kinds = kinds[: features.landmarks.shape[1]]
    features.landmarks.zero_()
    features.anchors.zero_()
    for place, tile in enumerate(sorted(kinds)):
        features.landmarks[tile - HIDDEN, place] = 1
    is_rare = amounts < np.sqrt(examples["grid"][0].size) / 2
    # A fill from all of a kind cannot tell how far apart they are, as two bases must be. One from the anchor can.
    if several := [tile for tile in kinds if amounts[tile] > 1.5 and is_rare[tile]]:
        features.anchors[several[0] - HIDDEN] = 1

    _scale_amounts(features, legend, examples)

    def error_with(passable: Array) -> float:
        states = [True, passable[GROUND], *passable]  # A hidden cell may yet be anything, and an open one is ground.
        features.passable.copy_(torch.tensor(np.array(states)))
        measures = _measure(features, judged["grid"])
        return _unexplained(torch.cat([measures.paths, measures.regions], 1).numpy(force=True), judged, legend)

    passable = features.passable[-HIDDEN:].numpy(force=True) > 0
    if is_first:
        passable = is_rare | np.isin(np.arange(tiles), [GROUND, *legend.piece_numbers])
    least = error_with(passable)
    for tile in np.tile(np.argsort(-amounts, kind="stable"), _SWEEPS):
        if (error := error_with(changed := passable ^ (np.arange(tiles) == tile))) < (1 - GAIN_MIN) * least:
            passable, least = changed, error
    error_with(passable)
    if is_first:
        features.usual.copy_(_measure(features, judged["grid"]).whole.mean(0))


def _scale_amounts(features: Features, legend: Legend, examples: Array) -> None:
    counts, table = np.bincount(examples["description"].ravel(), minlength=len(features.amounts)), features.amounts
    for place, name in enumerate(legend.measures[: table.shape[1] // 2]):
        values = {legend.phrases.index(each) + 1: value for each, (of, value) in legend.amounts.items() if of == name}
        if len(seen := np.repeat(list(values.values()), counts[list(values)])):
            for number, value in values.items():
                table[number, 2 * place] = 1
                table[number, 2 * place + 1] = float(np.clip((value - seen.mean()) / (seen.std() or 1), -5, 5))


def _measure(features: Features, grids: Array) -> Measures:
    parts = np.array_split(grids.astype(np.int64), min(grids.size // _CELLS_AT_ONCE + 1, len(grids)))
    found = (features(torch.as_tensor(part, device=features.usual.device)) for part in parts)
    wholes = [each._replace(cells=each.counts[:, :0]) for each in found]
    return Measures(*map(torch.cat, zip(*wholes, strict=True)))


def _unexplained(inputs: Array, judged: Array, legend: Legend) -> float:
    """The share of the variance that is left of being playable, plus that of each phrase and number of the playable."""
    playable, amounts = judged[judged["playable"]], legend.amounts
    described = (playable["description"][:, :, None] == np.arange(1, len(legend.phrases) + 1)).any(axis=1)
    properties = {phrase: amounts.get(phrase, (phrase, 1.0)) for phrase in legend.phrases}
    names = sorted({name for name, _ in properties.values()})
    values = np.array([[value * (name == each) for each in names] for name, value in properties.values()])
    targets = described @ values.reshape(len(properties), len(names))
    return _left(inputs, judged["playable"][:, None]) + _left(inputs[judged["playable"]], targets)


def _left(inputs: Array, targets: Array) -> float:
    """By leave-one-out error, or else whatever made more of the inputs vary would seem to explain more."""
    if len(inputs) < 2:
        return 0.0
    inputs, targets = inputs - inputs.mean(axis=0, dtype=np.float64), targets - targets.mean(axis=0)
    spread = inputs @ np.linalg.inv(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]))
    errors = (targets - spread @ (inputs.T @ targets)) / (1 - (spread * inputs).sum(axis=1, keepdims=True))
    return float((np.square(errors).sum(axis=0) / (np.square(targets).sum(axis=0) + 1e-9)).sum())
