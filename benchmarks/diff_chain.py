"""A node applies 1,000 successive lossy diffs, while a small MLP keeps learning the dungeon.

After each, its hash must be the trainer's, and its divergence from the trainer's weights is measured on test samples
that the codec never sees. A release that the gate finds unnecessary is not counted. For the trend, the mean of the
last hundred divergences is set against that of the first hundred.
"""

import statistics
import sys

import torch
from torch import nn

from benchmarks.harness import Row
from benchmarks.support.checkpoints import Classifier, dungeon_moves, flatten
from peerloom.node.models import apply_update, check_version, encode_snapshot
from peerloom.trainer.diffs import Fidelity, make_diff
from peerloom.trainer.diffs.fidelity import FidelityCheck
from peerloom.trainer.export import Exporter

DIFFS = 1000
FIRST_STEPS, STEPS_APART = 1000, 10
TREND_MAX = 1.1  # Means of a hundred differ by a few percent by chance.


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(55, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 5))

    def forward(self, view: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return self.layers(flatten({"view": view.flatten(1), **others}) / 2)


def run() -> list[Row]:
    torch.manual_seed(0)
    train = {name: torch.tensor(column) for name, column in dungeon_moves(100_000, 0).items()}
    labels = train.pop("move").long()
    samples, test = ({name: dungeon_moves(4000, seed)[name] for name in train} for seed in (10**6, 2 * 10**6))
    network, gate = Network(), Fidelity()
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    exporter = Exporter(Classifier(network), samples, ["move", "probabilities"])

    def trained(steps: int):
        for _ in range(steps):
            rows = torch.randint(len(labels), (128,))
            optimizer.zero_grad()
            logits = network(**{name: column[rows] for name, column in train.items()})
            nn.functional.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
        return exporter.export()

    released = trained(FIRST_STEPS)
    held = apply_update(None, encode_snapshot(released))
    matches, gated, tested, sizes, hint = 0, [], [], [], 1.0
    while len(tested) < DIFFS:
        target = trained(STEPS_APART)
        diff = make_diff(released, target, samples, gate, hint=hint)
        if diff.version is released:
            continue
        released, held, hint = diff.version, apply_update(held, diff.payload), diff.hint
        check_version(held)
        matches += held.hash == released.hash and bool(diff.fidelity)
        sizes.append(len(diff.payload))
        gated.append(diff.fidelity.get("probabilities", 0))
        tested.append(FidelityCheck(target, test, gate).verdict(held).errors["probabilities"])
    means = [round(statistics.mean(sizes[start : start + 100])) for start in range(0, DIFFS, 100)]
    print(f"mean bytes of each hundred diffs: {means}", file=sys.stderr)
    first, last = statistics.mean(tested[:100]), statistics.mean(tested[-100:])
    return [
        Row("diff_chain: lossy diffs whose hash matches", "diffs", matches, "all", DIFFS, 1, higher_is_better=True),
        Row("diff_chain: worst diff, as gated", "mean KL", max(gated), "the gate", gate.kl_max, 1),
        Row("diff_chain: worst diff, on test samples", "mean KL", max(tested), "the gate", gate.kl_max, 1),
        Row("diff_chain: last hundred diffs", "mean KL", last, "the first hundred", first, 1 / TREND_MAX),
    ]
