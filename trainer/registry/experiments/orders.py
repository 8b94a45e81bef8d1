"""Starting and stopping experiments, and setting values. Each takes the lock, logs and signs. They block."""

from typing import Any

from msgspec.structs import replace

from peerloom.datavault.schema import schema_of
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.experiment import GAME_DEFAULT, VALUES_MAX, VALUES_RELEASE, ReleasedValue
from peerloom.node.releases.format import VERSIONS_MAX
from peerloom.node.releases.model_spec import MODEL_NAME, model_names
from peerloom.node.studio import Studio
from peerloom.trainer.registry.admission import check_changeable
from peerloom.trainer.registry.experiments.design import ExperimentDesign, encoded_values
from peerloom.trainer.registry.experiments.records import ExperimentRecord, running_in
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.rollout.state import ModelReleaseState, chosen_by_hand, made_stable, with_experiment
from peerloom.trainer.registry.signer import ReleaseSigner


def start(signer: ReleaseSigner, studio: Studio, name: str, design: ExperimentDesign) -> LogEntry:
    if bool(design.versions) == bool(design.values):
        raise UsageError("give each arm with --value, or each with --version, and the control first")
    schema, reason = schema_of(studio.trust_store.current), f"an experiment on {name} starts"
    if design.values:
        experiment = design.experiment(encoded_values(design.values), schema, "", studio.seams)
        with signer.editing(VALUES_RELEASE) as state:
            value = replace(_free_value(signer, studio, state, name), experiment=experiment)
            return signer.append(VALUES_RELEASE, "experiment", reason, _with_value(state, value))
    signer.known(name)
    with signer.editing(name) as state:
        check_changeable(name, state)
        plan = state.plan
        if plan.stable is None:
            raise UsageError(f"{name!r} has no stable version for the devices that cannot take part; promote one")
        if plan.trial or plan.scheduled:
            way_out = "promote it or roll it back" if plan.trial else "cancel that"
            raise UsageError(
                f"a version of {name!r} is {'rolling out' if plan.trial else 'scheduled'}; {way_out} first"
            )
        prefixes = [plan.stable if each == "stable" else each for each in design.versions]
        versions = [signer.history.record(name, prefix).hash for prefix in prefixes]
        experiment = design.experiment(versions, schema, signer.spec(name).stream, studio.seams)
        if len({*plan.versions, *versions}) > VERSIONS_MAX:
            raise UsageError(f"a release names {VERSIONS_MAX} versions at most, and {len(plan.versions)} are live")
        return signer.append(name, "experiment", reason, with_experiment(state, experiment))


def stop(signer: ReleaseSigner, record: ExperimentRecord, keep: int | None, reason: str) -> LogEntry:
    """Everyone gets the arm `keep`, or with None goes back to what was live before."""
    choice = None if keep is None else record.experiment.arms[keep].choice
    with signer.editing(record.release) as state:
        if record not in running_in(signer.known(record.release)):
            raise UsageError(f"the experiment on {record.name!r} has stopped already")
        if not record.is_of_model:
            before = next(value.json for value in state.plan.values if value.name == record.name)
            state = _with_value(state, ReleasedValue(record.name, choice or before))
        elif choice in (None, state.plan.stable):
            state = with_experiment(state, None)
        else:
            assert choice is not None
            state = made_stable(chosen_by_hand(state, choice), choice, signer.signature_of(record.name))
        return signer.append(record.release, "experiment", reason, state)


def set_value(signer: ReleaseSigner, studio: Studio, name: str, value: Any) -> LogEntry:
    """Give every game this value. None leaves it to the game again."""
    [encoded] = encoded_values([value])
    with signer.editing(VALUES_RELEASE) as state:
        if _free_value(signer, studio, state, name).json == encoded == GAME_DEFAULT:
            raise UsageError(f"{name!r} is not set; {suggest(name, [each.name for each in state.plan.values])}")
        state = _with_value(state, ReleasedValue(name, encoded))
        return signer.append(VALUES_RELEASE, "experiment", f"{name} is set to {encoded}", state)


def _free_value(signer: ReleaseSigner, studio: Studio, state: ModelReleaseState, name: str) -> ReleasedValue:
    """The value of this name as it stands, if it may be changed."""
    if not MODEL_NAME.fullmatch(name):
        raise UsageError(f"{name[:80]!r} cannot name a value: use 1 to 64 letters, digits, '_' or '-'")
    value = next((each for each in state.plan.values if each.name == name), None)
    if value is None and name in (*model_names(studio.trust_store.current), *signer.history.models()):
        raise UsageError(f"{name!r} is a model: compare its versions with --version, or give the value another name")
    if value and value.experiment:
        raise UsageError(f"{name!r} is in an experiment; `peerloom experiment stop {name}` ends it")
    return value or ReleasedValue(name)


def _with_value(state: ModelReleaseState, value: ReleasedValue) -> ModelReleaseState:
    values = [each for each in state.plan.values if each.name != value.name]
    values += [] if value == ReleasedValue(value.name) else [value]
    if len(values) > VALUES_MAX:
        raise UsageError(f"a network has at most {VALUES_MAX} values; `peerloom experiment set NAME null` removes one")
    return replace(state, plan=replace(state.plan, values=tuple(values)))
