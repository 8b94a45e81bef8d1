"""A feature of the studio's own. It is exported inside the model, so the game computes nothing."""

import torch


class Grip(torch.nn.Module):
    """The sideways force that the bend ahead asks of the tyres."""

    def forward(self, inputs):
        # This model looks back, so each input has an axis of steps, and the last is now.
        return inputs["bend"][:, -1].abs() * inputs["speed"][:, -1] ** 2
