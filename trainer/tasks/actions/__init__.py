"""From a network's outputs to a distribution over all of a model's targets, for training and for the shipped graph.

`objective.py` joins them to a network. `heads.py` has the module, `mixture.py` the joint distribution, `parts.py`
that of one target, and `noise.py` turns a seed into random numbers inside the graph.
"""
