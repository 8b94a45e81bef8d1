"""A game small enough to learn in a moment: the move is the largest of three numbers."""

import numpy as np

STREAM = """
name = "toy"
[streams.play.fields]
seen = { dtype = "float32", shape = [3] }
step = { dtype = "int32" }
move = { dtype = "uint8", classes = 3 }
reward = { dtype = "float32" }
[streams.play.outcome]
won = { dtype = "bool" }
"""


def project(model="", buffers="wait_s = 0", training="", task="imitation", inputs='["seen"]', target='"move"'):
    return f"""{STREAM}
[models.bot]
task = "{task}"
stream = "play"
inputs = {inputs}
{f"target = {target}" if target else ""}
{model}
[models.bot.buffers]
{buffers}
[models.bot.training]
width = 16
dropout = 0.0
batch_size = 60
{training if "learning_rate" in training else f"learning_rate = 0.02{chr(10)}{training}"}
"""


def playing_project(model="", reward="reward"):
    keys = 'task = "reinforcement"\nstream = "play"\ninputs = ["seen"]\ntarget = "move"'
    return f'{STREAM}[models.bot]\n{keys}\nreward = "{reward}"\n{model}'


def games(count, steps=10, seed=0, move=lambda seen, rng: seen.argmax(1)):
    """`step` numbers the samples of all games."""
    rng, played = np.random.default_rng(seed), []
    for number in range(count):
        seen = rng.normal(size=(steps, 3)).astype(np.float32)
        first = seed * 10**6 + number * steps
        columns = {
            "seen": seen,
            "step": np.arange(first, first + steps),
            "move": move(seen, rng),
            "reward": np.ones(steps),
        }
        played.append((columns, {"won": number % 2 == 0}))
    return played


def train(room, learner):
    """As `Classroom.finish`, without the seconds that exporting a candidate takes."""
    learner._offer = lambda: None
    room.finish(learner)
    return learner


def answers(learner, **inputs):
    import torch

    with torch.no_grad():
        found = learner.state.best.answer({name: torch.tensor(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in found.items()}
