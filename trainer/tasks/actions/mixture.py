"""The joint distribution of all of a model's targets, for a batch of rows.

It is a mixture. A draw first picks one component, and then every target from that component, so a jump comes with the
direction that people jump in, and a stick at -1 or 1 is never at 0. Unlike a chain of conditional heads, it gives the
joint probability and each target's own exactly, and its graph has the same size however many elements a target has.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from peerloom.trainer.tasks.actions.parts import Classes, Numbers, along, split

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Actions:
    """Actions go in and come out by target, as they are recorded. Each method gives one value for each row."""

    parts: Mapping[str, Classes | Numbers]
    log_weights: Tensor | None  # Of the components. None where there is one, and the parts then have no axis for it.
    legal: Tensors  # By target, with a last axis of classes.
    noise_sizes: list[int]  # The random numbers that each target takes, and then a mixture's choice of a component.

    def log_prob(self, actions: Tensors) -> Tensor:
        """Of all the targets together. It is exact for what `draw` gives at a temperature of 1."""
        if self.log_weights is None:
            return _sum([part.log_prob(actions[name]) for name, part in self.parts.items()])
        logs = [part.log_prob(actions[name][:, None]) for name, part in self.parts.items()]
        return _sum([self.log_weights, *logs]).logsumexp(1)

    def entropy(self) -> Tensor:
        """For a mixture, that within its components, which is a lower bound."""
        return self._expected(_sum([part.entropy() for part in self.parts.values()]))

    def kl(self, other: Self) -> Tensor:
        """The KL divergence of `other` from this. For mixtures, an upper bound, which pairs their components."""
        theirs: Mapping[str, Any] = other.parts
        within = _sum([part.kl(theirs[name]) for name, part in self.parts.items()])
        if self.log_weights is None or other.log_weights is None:
            return within
        return self._expected(within + self.log_weights - other.log_weights)

    def summaries(self) -> dict[str, Tensor]:
        """Each target by itself: its logits, or its mean in standard units."""
        return {name: part.summary(self.log_weights) for name, part in self.parts.items()}

    def probabilities(self, name: str) -> Tensor:
        """Of one class target by itself. Where nothing is legal, all are 0."""
        part = self.parts[name]
        assert isinstance(part, Classes)
        shares = part.logits.softmax(-1) if self.log_weights is None else self._expected(part.logits.exp())
        return torch.where(self.legal[name], shares, 0) if name in self.legal else shares

    def draw(self, temperature: Tensor | float = 1.0, noise: Tensor | None = None) -> dict[str, Tensor]:
        """With Gumbel values from `Heads.noise`, or else torch's generator. A temperature of 0 is `likeliest`."""
        if noise is None:
            noise = -self._no_noise().exponential_().clamp(min=1e-30).log()
        if not isinstance(temperature, Tensor):
            temperature = torch.full_like(noise[:, 0], temperature)
        temperature = temperature.unsqueeze(1)
        shares = split(noise, self.noise_sizes)
        parts = self.parts if self.log_weights is None else self._component(self.log_weights, shares[-1], temperature)
        return {name: part.draw(own * temperature) for (name, part), own in zip(parts.items(), shares, strict=False)}

    def likeliest(self) -> dict[str, Tensor]:
        if self.log_weights is None:
            return {name: part.draw(None) for name, part in self.parts.items()}
        return self.draw(0.0, self._no_noise())

    def _no_noise(self) -> Tensor:
        first = next(iter(self.parts.values()))
        like = first.logits if isinstance(first, Classes) else first.centres
        return like.new_zeros(like.shape[0], sum(self.noise_sizes))

    def _component(self, log_weights: Tensor, noise: Tensor, temperature: Tensor) -> dict[str, Classes | Numbers]:
        """One component for each row, drawn from about p ** (1 / temperature).

        The heaviest component need not hold the likeliest action, since several may share another. So each is judged
        by the whole mixture's probability at its mode.
        """
        overlaps = _sum([log_weights[:, None], *(part.overlap() for part in self.parts.values())])
        scores = temperature * (log_weights + noise) + (1 - temperature).clamp(min=0) * overlaps.logsumexp(2)
        chosen = (scores.argmax(1, keepdim=True) == torch.arange(scores.shape[1], device=scores.device)).float()
        neighbours = (overlaps * chosen[:, :, None]).sum(1).softmax(1)
        return {name: part.component(chosen, neighbours, temperature) for name, part in self.parts.items()}

    def _expected(self, values: Tensor) -> Tensor:
        return values if self.log_weights is None else (values * along(self.log_weights.exp(), values)).sum(1)


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
