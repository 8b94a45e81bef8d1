"""The parts of which an edge's store and the studio's mirror are both made, and the tasks that keep them whole.

The parts of one store share a StoreIndex, and so its transactions. Each table is written by one class, which gives its
queries names. A class may join another's table to read it, where that saves statements.
"""
