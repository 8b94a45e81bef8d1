"""Finds the fields of its stream that a model's settings name. Each function raises if they do not fit."""

from peerloom.datavault.schema import Field, Stream
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec

BUFFERS_MAX = 4096  # Each step visits every buffer.
EXTRA_CLASSES_MAX = 4  # Such as "wait", after the places of a list, where no `points_at` names the list.


def class_count(field: Field) -> int | None:
    """How many classes a field has. A bool has two."""
    return 2 if field.dtype == "bool" else field.classes


def previous_name(target: str) -> str:
    """With `previous_action`, the name of the input that holds a target's value at the step before."""
    return f"previous_{target}"


def input_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    return [find_field("input", name, stream.fields, lists=True) for name in spec.inputs]


def target_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    fields = stream.outcome if spec.task_entry.target == "outcome" else stream.fields
    return [find_field("target", name, fields) for name in spec.targets]


def mask_fields(spec: ModelSpec, stream: Stream) -> dict[str, Field]:
    """The mask of each target that has one. A mask that is given with no target belongs to the one that it fits."""
    if not spec.mask:
        return {}
    targets = tuple(target_fields(spec, stream))
    if isinstance(spec.mask, dict):
        pairs = [
            (find_field("masked target", key, targets), find_field("mask", spec.mask[key], stream.fields, lists=True))
            for key in spec.mask
        ]
    else:
        mask = find_field("mask", spec.mask, stream.fields, lists=True)
        pairs = [(target, mask) for target in targets if len(targets) == 1 or mask.padded_shape in _mask_shapes(target)]
        if len(pairs) != 1:
            raise UsageError(f'the mask fits {len(pairs)} of the targets; write mask = {{ TARGET = "{mask.name}" }}')
    for target, mask in pairs:
        if not (shapes := _mask_shapes(target)):
            raise UsageError(f"the target {target.name!r} has no classes, so it can have no mask")
        if mask.padded_shape not in shapes or "float" in mask.dtype or mask in targets:
            raise UsageError(
                f"the mask of {target.name!r} must be another field, of bools with shape {list(shapes[0])}, "
                f"and {mask.name!r} is {mask.dtype} with shape {list(mask.padded_shape)}"
            )
    return {target.name: mask for target, mask in pairs}


def _mask_shapes(target: Field) -> list[tuple[int, ...]]:
    """A flag for each class, of each element or of all alike. For bools, a flag for each that may be true."""
    if target.dtype == "bool":
        return [target.shape, (*target.shape, 2)]
    return [(*target.shape, target.classes), (target.classes,)] if target.classes else []


def pointed_lists(spec: ModelSpec, stream: Stream) -> dict[str, list[Field]]:
    """For each target that may pick an item, the list that `points_at` names, or else those that its classes fit."""
    lists = tuple(each for each in input_fields(spec, stream) if each.max_items)
    targets, named = tuple(target_fields(spec, stream)), spec.points_at
    pointed = {}
    for target in targets if named is None and spec.task_entry.is_policy and not spec.network else ():
        extras = {each: (target.classes or 0) - each.padded_shape[0] for each in lists}
        if fitting := [each for each, extra in extras.items() if 0 <= extra <= EXTRA_CLASSES_MAX]:
            pointed[target.name] = fitting
    if isinstance(named, str) and len(targets) != 1:
        raise UsageError(f'there are {len(targets)} targets; write points_at = {{ TARGET = "{named}" }}')
    for key, name in ({targets[0].name: named} if isinstance(named, str) else named or {}).items():
        target, items = find_field("pointing target", key, targets), find_field("input list", name, lists, lists=True)
        if spec.network:
            raise UsageError("points_at is for the default network; your own gives a logit for each place itself")
        if (target.classes or 0) < items.padded_shape[0]:
            raise UsageError(f"to point at {name!r}, the target {key!r} needs classes = {items.max_items} or more")
        pointed[key] = [items]
    return pointed


def key_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    """The fields whose classes or bins pick a sample's buffer."""
    targets = target_fields(spec, stream)
    if spec.buffers.by is None and not spec.buffers.bins:
        pointing = pointed_lists(spec, stream)  # A place in a list is no kind of move, so there is nothing to balance.
        targets = [each for each in targets if each.name not in pointing]
        return [each for each in targets if not each.shape and 0 < (class_count(each) or 0) <= BUFFERS_MAX][:1]
    return [find_field("buffer key", name, (*targets, *stream.fields)) for name in spec.buffers.by or spec.buffers.bins]


def key_count(spec: ModelSpec, field: Field) -> int:
    bins = spec.buffers.bins.get(field.name)
    return class_count(field) or 0 if bins is None else len(bins) + 1


def find_field(role: str, name: str, fields: tuple[Field, ...], *, scalar: bool = False, lists: bool = False) -> Field:
    found = next((each for each in fields if each.name == name), None)
    if found is None:
        raise UsageError(
            f"the {role} {name!r} is not one of: {', '.join(each.name for each in fields) or '(none declared)'}"
        )
    if not found.dtype.startswith(("bool", "int", "uint", "float")):
        raise UsageError(f"the {role} {name!r} is {found.dtype}, and a model needs numbers")
    if found.max_items and not lists:
        raise UsageError(f"the {role} {name!r} is a list, which only an input or a mask can be")
    if scalar and found.shape:
        raise UsageError(f"the {role} {name!r} must be one number, and has shape {list(found.shape)}")
    return found
