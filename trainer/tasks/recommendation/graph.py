"""The graph that ranks items. Its work grows with the player's history, and hardly with the catalog.

Every item has a slot in one row of scores. Items that the model does not know share spare slots by a hash, so that one
which the player has is still left out. A negative number is padding, and -1 among `offered` stands for every item.
"""

import math
from collections.abc import Mapping

from peerloom.node.models import Version
from peerloom.node.releases.model_spec import OPSET_MIN, ModelSpec
from peerloom.trainer.data.examples import Array
from peerloom.trainer.export.building import END, GraphBuilder, GraphValue

RANKED_MAX = 100  # Items in an answer, unless the game offers more.
VOTERS_MAX = 1000  # The newest items of a history vote. All of it is left out of the answer.
SPARE_SLOTS = 4093  # A prime, so that ids with a round stride do not collide.
POPULARITY_VOTE = 0.08  # It alone decides for a new player. Chosen by cross-validation on Steam's training players.
_LEFT_OUT = -1e30


def ranking_version(spec: ModelSpec, solution: Mapping[str, Array]) -> Version:
    adds = spec.opset != OPSET_MIN  # A scatter that adds came with opset 16.
    graph, count = GraphBuilder(OPSET_MIN + adds), len(solution["ids"])
    tables = {name: graph.tensor(name, array) for name, array in solution.items()}
    history = graph.Pad(graph.input(spec.targets[0], "int64", (-1,)), [0, 1, 0, 0], -1)  # Never empty.
    history_slots = _slots(graph, history, tables["ids"], solution["ids"])
    voters = graph.Slice(history_slots, [-VOTERS_MAX], [END], [1])
    rows = graph.Min(voters, count)
    say = _say(graph, spec, voters, tables["typical"]) * graph.Gather(tables["scales"], rows)
    votes, places = (
        graph.Gather(tables["weights"], rows).cast() * say.unsqueeze(2),
        graph.Gather(tables["neighbours"], rows),
    )

    def by_slot(name: str) -> GraphValue:
        return graph.Pad(tables[name].cast(), [0, 1 + SPARE_SLOTS])

    batch = graph.Concat(graph.Shape(history, end=1), [1], axis=0)
    scores = graph.Expand(by_slot("popularity") * POPULARITY_VOTE, batch)
    if adds:
        scores = graph.ScatterElements(scores, graph.Flatten(places), graph.Flatten(votes), axis=1, reduction="add")
    else:
        blank = graph.ConstantOfShape(graph.Concat(graph.Shape(rows), [count + 1], axis=0))
        scores += graph.Pad(graph.ScatterElements(blank, places, votes, axis=2).sum(1), [0, 0, 0, SPARE_SLOTS])
    if spec.repeats:
        own = graph.GatherElements(scores, history_slots, axis=1) + graph.Gather(by_slot("replay"), history_slots)
    else:
        own = graph.Expand(_LEFT_OUT, graph.Shape(history))
    scores = graph.ScatterElements(scores, history_slots, own, axis=1)

    offered = graph.Pad(graph.input("offered", "int64", (-1,)), [0, 1, 0, 0], -2)
    offers_all = graph.Equal(offered, -1).cast().sum(1, keep=True) > 0.0
    best_scores, best = graph.nodes("TopK", 2, graph.Slice(scores, [0], [count], [1]), [min(RANKED_MAX, count)])
    offered_scores = _offered_scores(graph, scores, _slots(graph, offered, tables["ids"], solution["ids"]), count)
    items = graph.Concat(graph.Gather(tables["ids"], best), offered, axis=1)
    best_scores = graph.Where(offers_all, best_scores, _LEFT_OUT)
    scores = graph.Concat(best_scores, graph.Where(offers_all | (offered < 0), _LEFT_OUT, offered_scores), axis=1)

    length = graph.ReduceMax((scores > _LEFT_OUT).cast().sum(1)).cast("int64")  # In a batch, the longest answer's.
    scores, order = graph.nodes("TopK", 2, scores, graph.Max(length, 1))
    items, is_ranked = graph.GatherElements(items, order, axis=1), scores > _LEFT_OUT
    padded = {"items": graph.Where(is_ranked, items, -1), "scores": graph.Where(is_ranked, scores, 0.0)}
    return graph.version(**{name: graph.Slice(value, [0], length, [1]) for name, value in padded.items()})


def _slots(graph: GraphBuilder, items: GraphValue, table: GraphValue, ids: Array) -> GraphValue:
    """Each item's place among the sorted `ids`. Padding gets the slot after those, and an unknown item a spare one."""
    last = len(ids) - 1
    if ids[-1] == last:
        place, is_known = items, items < len(ids)
    else:  # A binary search, which ONNX has no operator for.
        place = items * 0
        for power in reversed(range(max(1, last.bit_length()))):
            probe = graph.Min(place + 2**power, last)
            place = graph.Where(graph.Gather(table, probe) > items, place, probe)
        is_known = graph.Equal(graph.Gather(table, place), items)
    spare = graph.Mod(items, SPARE_SLOTS) + (len(ids) + 1)
    return graph.Where(items < 0, len(ids), graph.Where(is_known, place, spare))


def _say(graph: GraphBuilder, spec: ModelSpec, voters: GraphValue, typical: GraphValue) -> GraphValue:
    """What each entry of a history counts for. The entries of one item share what `ease.emphasis` gives it."""
    same = graph.Equal(voters.unsqueeze(1), voters.unsqueeze(2)).cast()
    if not spec.weight:
        return graph.Reciprocal(same.sum(2))
    weights = graph.Slice(
        graph.Pad(graph.input(spec.weight, "float32", (-1,)), [0, 1, 0, 0]), [-VOTERS_MAX], [END], [1]
    )
    totals = (same * graph.Clip(weights, 0.0, 1e30).unsqueeze(1)).sum(2)
    return (graph.Log(totals / typical + 1.0) / math.log(2) + 2.0) / (same.sum(2) * 3.0)


def _offered_scores(graph: GraphBuilder, scores: GraphValue, slots: GraphValue, count: int) -> GraphValue:
    """A new item gets the mean score of the others on offer, so that it is seen, and can be learned."""
    found = graph.GatherElements(scores, slots, axis=1)
    is_wanted = found > _LEFT_OUT
    is_known = is_wanted & (slots < count) & ~graph.Equal(found, 0.0)  # An unplayed item has no popularity.
    mean = graph.Where(is_known, found, 0.0).sum(1, keep=True) / graph.Max(is_known.cast().sum(1, keep=True), 1.0)
    return graph.Where(is_wanted & ~is_known, mean, found)
