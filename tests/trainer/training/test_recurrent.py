"""The recurrent core gives the same answers over whole sequences as it does step by step."""

import torch

from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.recurrent import Memory


def test_sequences_of_any_lengths_match_single_steps():
    torch.manual_seed(0)
    network, lengths = DefaultNetwork({"_vector": (5,)}, 3, 16, 0.0, recurrent=True), [4, 1, 7]
    rows, first = torch.randn(sum(lengths), 5), torch.randn(len(lengths), network.state_size)
    whole = Memory(first, lengths)
    outputs = network({"_vector": rows}, whole)
    for number, (steps, expected) in enumerate(zip(rows.split(lengths), outputs.split(lengths), strict=True)):
        memory = Memory(first[number : number + 1])
        found = torch.cat([network({"_vector": step[None]}, memory) for step in steps])
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(memory.state[0], whole.state[number])
