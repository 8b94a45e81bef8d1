"""The part of the default network that reads lists. Nothing in it depends on the order of their items.

Each item is embedded together with the sample's other numbers, so that it can be judged against the player's own state.
The items of all lists then attend to one another, and each list is pooled into a fixed number of features.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]

HEADS = 2
FIRST_LAYER_FACTOR = 4  # An item has few features, so a wide first layer is cheap, and it speeds learning most.
PAIRS_ITEMS_MAX = 128  # With room for more, items attend to summaries of the lists, whose cost is not quadratic.
SUMMARIES = 8
ABSENT = -1e4  # The attention logit of a place that holds no item.


def item_width(width: int) -> int:
    """The length of an encoded item, in a network of this width. It is a multiple of HEADS."""
    return HEADS * max(8, width // 16)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries, self.keys, self.values = (nn.Linear(width, width) for _ in range(3))

    def forward(self, readers: Tensor, items: Tensor, bias: Tensor | None) -> Tensor:
        """(rows, readers, width), from (rows, items, width). `bias` is added to each item's logits."""
        queries, keys, values = (
            layer(each).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for layer, each in ((self.queries, readers), (self.keys, items), (self.values, items))
        )
        logits = queries / math.sqrt(keys.shape[-1]) @ keys.transpose(2, 3)
        weights = (logits if bias is None else logits + bias[:, None, None]).softmax(-1)
        return (weights @ values).transpose(1, 2).flatten(2)  # type: ignore[no-any-return]


class ListEncoder(nn.Module):
    """`shapes` has each list's (places, features), of which the first is 1 where a place holds an item."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], context: int, width: int) -> None:
        super().__init__()
        self.names, self.width = list(shapes), width
        self.size = 2 * width * len(shapes)  # Of the pooled features.
        first = FIRST_LAYER_FACTOR * width
        self.embeddings = nn.ModuleList(nn.Linear(features, first) for _, features in shapes.values())
        self.context = nn.Linear(context, first, bias=False)
        self.mixing = nn.Sequential(nn.ReLU(), nn.Linear(first, width), nn.LayerNorm(width))
        self.attention = _Attention(width)
        is_long = sum(places for places, _ in shapes.values()) > PAIRS_ITEMS_MAX
        self.summaries = nn.Parameter(torch.randn(1, SUMMARIES, width)) if is_long else None
        self.summarizing = _Attention(width) if is_long else None
        self.feed_forward = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.pooling = nn.Linear(width, HEADS, bias=False)

    def forward(self, inputs: Tensors, context: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The pooled features, and each list's items as (rows, places, width). Unused places at the end may be cut."""
        lists = [_shortened(inputs[name]) for name in self.names]
        present = torch.cat([each[:, :, 0] for each in lists], 1)
        bias = ABSENT * (1 - present)
        items = torch.cat([embed(each) for embed, each in zip(self.embeddings, lists, strict=True)], 1)
        items = self.mixing(items + self.context(context)[:, None])
        if self.summaries is None or self.summarizing is None:
            items = items + self.attention(items, items, bias)
        else:
            items = items + self.attention(items, self.summarizing(self.summaries, items, bias), None)
        items = (items + self.feed_forward(items)) * present[:, :, None]
        encoded, pooled, start = {}, [], 0
        for name, given in zip(self.names, lists, strict=True):
            span = slice(start, start := start + given.shape[1])
            encoded[name] = own = items[:, span]
            weights = (self.pooling(own) + bias[:, span, None]).softmax(1)
            pooled += [(own.unflatten(2, (HEADS, -1)) * weights[..., None]).sum(1).flatten(1), own.amax(1).relu()]
        return torch.cat(pooled, 1), encoded


def _shortened(items: Tensor) -> Tensor:
    """Without the places at the end that no row uses. An exported graph keeps them, since its shapes are fixed."""
    if torch.compiler.is_exporting():
        return items
    used = items[:, :, 0].amax(0).nonzero()
    return items[:, : int(used[-1]) + 1 if len(used) else 1]
