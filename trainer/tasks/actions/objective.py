"""The base of the networks that answer with their targets: preprocessing, the network and the heads, with no loss."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from peerloom.datavault.schema.fields import COUNT_PREFIX
from peerloom.node.models.version import MODES, SEED, TEMPERATURE
from peerloom.node.releases.model_fields import class_count
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import Examples
from peerloom.trainer.tasks.actions.heads import Heads
from peerloom.trainer.tasks.actions.mixture import Actions
from peerloom.trainer.tasks.actions.parts import Classes
from peerloom.trainer.tasks.actions.pointer import pointers_of
from peerloom.trainer.tasks.example_objective import ExampleObjective
from peerloom.trainer.tasks.list_encoder import item_width
from peerloom.trainer.tasks.measures import MODE_WEIGHTS, probabilities_name
from peerloom.trainer.tasks.recurrent import Memory

Tensors = Mapping[str, Tensor]

CLASS_DROPOUT = 0.3


class ActionObjective(ExampleObjective):
    """A subclass supplies `forward`, the loss. `components` and `spread` are as for `Heads`."""

    def __init__(
        self,
        examples: Examples,
        folder: Path,
        components: int | None = None,
        *,
        spread: bool = True,
        dropout: float | None = None,
    ) -> None:
        super().__init__(examples, folder)
        self.draws = examples.spec.task_entry.is_policy
        self._item_width = item_width(examples.spec.training.width)
        self._pointers = pointers_of(examples, self._item_width)
        self._pointed = {field.name: field for pointer in self._pointers for field in pointer.lists}
        queries = {pointer.target.name: self._item_width for pointer in self._pointers}
        heads = Heads(examples.targets, components, spread=spread, pointers=queries)
        has_classes = any(class_count(field) for field in examples.targets)
        places = {name: field.shape[0] for name, field in self._pointed.items()}
        self._build(heads.width, CLASS_DROPOUT * has_classes if dropout is None else dropout, pointed=places)
        self.heads = heads  # After the network, whose parameters a checkpoint numbers from 0.
        self.pointers = nn.ModuleList(self._pointers)
        blank = {name: torch.ones(2, *field.shape) for name, field in examples.masks.items()}
        keys = {pointer.target.name: torch.zeros(2, *pointer.keys.shape) for pointer in self._pointers}
        with torch.no_grad():
            self.outputs = list(self._outputs(heads(torch.zeros(2, heads.width), blank, keys), {}))

    def observe(self, batch: TrainingBatch) -> None:
        super().observe(batch)
        for pointer in self._pointers:
            columns = self.tensors(batch.rows)
            pointer.observe(columns[pointer.target.name], self._counts(columns))

    def actions(self, inputs: Tensors, outputs: Tensor | None = None, memory: Memory | None = None) -> Actions:
        """The policy for these inputs and masks, as `tensors` gives them; from the network's `outputs`, if known."""
        outputs = self._run(inputs, self.preprocessor(inputs), memory) if outputs is None else outputs
        masks = {
            target: self._examples.latest(field, inputs[field.name]) for target, field in self._examples.masks.items()
        }
        keys, items, start = {}, {}, self.heads.width
        for name, field in self._pointed.items():
            span = slice(start, start := start + field.shape[0] * self._item_width)
            items[name] = torch.unflatten(outputs[:, span], 1, (field.shape[0], self._item_width))
        for pointer in self._pointers:
            name = pointer.target.name
            keys[name], possible = pointer(items, self._counts(inputs))
            masks[name] = pointer.legal(possible, masks.get(name), inputs.get(name) if self.training else None)
        return self.heads(outputs[:, : self.heads.width] if keys else outputs, masks, keys)  # type: ignore[no-any-return]

    def answer(self, inputs: Tensors, memory: Memory | None = None) -> dict[str, Tensor]:
        return self._outputs(self.actions(inputs, memory=memory), inputs)

    def _counts(self, inputs: Tensors) -> dict[str, Tensor]:
        """How many items each pointed list has now."""
        latest = self._examples.latest
        return {name: latest(field, inputs[COUNT_PREFIX + name]) for name, field in self._pointed.items()}

    def _outputs(self, actions: Actions, inputs: Tensors) -> dict[str, Tensor]:
        """The targets, drawn if the inputs hold a seed; the classes' probabilities; and a mixture's components."""
        if SEED in inputs:
            outputs = actions.draw(inputs[TEMPERATURE], self.heads.noise(inputs[SEED]))
        else:
            outputs = actions.likeliest()
        modes = {} if actions.log_weights is None else {MODE_WEIGHTS: actions.log_weights.exp()}
        for name, part in actions.parts.items():
            if isinstance(part, Classes):
                outputs[probabilities_name(self._spec, name)] = actions.probabilities(name)
            if modes and isinstance(part, Classes):
                modes[f"{MODES}{name}_probabilities"] = part.logits.exp()
            elif modes and not isinstance(part, Classes) and part.scales is not None:
                modes[f"{MODES}{name}_centres"] = part.in_field_units(part.centres)
                modes[f"{MODES}{name}_scales"] = part.scales * part.units.spread.reshape(part.field.shape)
        return outputs | modes
