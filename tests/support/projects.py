"""A small project whose model is quick to learn: is the first number above the second?"""

STREAMS = """
name = "counting"

[streams.steps.fields]
serial = { dtype = "uint32" }
pair = { dtype = "float32", shape = [2] }
above = { dtype = "uint8", classes = 2 }
"""

WITH_MODEL = (
    STREAMS
    + """
[models.judge]
task = "imitation"
stream = "steps"
inputs = ["pair"]
target = "above"
"""
)


def write_project(folder, text=STREAMS):
    path = folder / "peerloom.toml"
    path.write_text(text)
    return path


def sample(serial):
    pair = [serial * 7919 % 101, serial * 104729 % 103]
    return {"serial": serial, "pair": pair, "above": int(pair[0] > pair[1])}


def play(node, serials):
    """Record one sample for each serial, in episodes of fifty."""
    for start in range(0, len(serials), 50):
        with node.episode("steps") as episode:
            for serial in serials[start : start + 50]:
                episode.record(**sample(serial))
