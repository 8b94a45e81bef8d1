"""Asks the network how far players' erasure tags are used, since another copy of the home may have used more."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from peerloom.datavault.client import look_up_tags
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.methods import TAGS_MAX, TagState
from peerloom.datavault.tokens import TagSearch
from peerloom.netflow.peer import Peer
from peerloom.node.spool.erasure_key import TagSequence

# An erasure looks this far past the last used tag. Gaps are rare: an outbox was damaged, or edges dropped old claims.
ERASURE_GAP = 64
IDLE_GAP = 2  # The same for a player who was erased before, so that a server's past players add little to each erasure.


@dataclass
class Findings:
    ends: dict[bytes, int] = field(default_factory=dict)  # By player, the counter after the last used tag.
    erased: set[bytes] = field(default_factory=set)  # The players whom another copy has erased.
    edges: float = math.inf  # The fewest that answered one of the questions.


async def search_tags(peer: Peer, gaps: Iterable[tuple[TagSequence, int]], everywhere: bool) -> Findings:
    """Each sequence comes with the number of unused tags in a row that ends its search.

    Once any tag turns out to be used, every edge is asked.
    """
    searches = {each.player: TagSearch(each.secret, each.used, gap) for each, gap in gaps}
    findings = Findings()
    while wanted := {player: tags for player, search in searches.items() if (tags := search.next_tags())}:
        states = b""
        for batch in batches(itertools.chain(*wanted.values()), count=TAGS_MAX):
            answer = await look_up_tags(peer, batch, everywhere)
            states += answer.states
            if everywhere:
                findings.edges = min(findings.edges, answer.edges)
        everywhere, start = True, 0
        for player, tags in wanted.items():
            theirs, start = states[start : start + len(tags)], start + len(tags)
            searches[player].learn(theirs)
            if TagState.ERASED in theirs:
                findings.erased.add(player)
    findings.ends = {player: search.end for player, search in searches.items()}
    return findings
