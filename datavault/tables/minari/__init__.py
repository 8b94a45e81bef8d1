"""Minari datasets, read and written without the Minari library, which would bring Gymnasium with it.

A place is the path of an array within an episode, such as ("observations", "image"). Minari's Tuple spaces
number their parts from "0".
"""
