"""Which builds of a game a version would break, and how those that cannot notice are spared.

A game keeps the last version that fits its inputs and outputs. One that shipped with Peerloom 0.2.0 looks only at the
inputs, so a release hides from it the versions that would take away an output.
"""

from collections.abc import Iterable

from peerloom.node.models import Signature
from peerloom.node.models.version import Port
from peerloom.node.releases.format import ReleasePlan
from peerloom.trainer.registry.rollout.state import SignatureOf


def hidden_versions(
    plan: ReleasePlan, history: Iterable[ReleasePlan], added: str | None, signature_of: SignatureOf
) -> tuple[str, ...]:
    """The versions of `plan` that games of 0.2.0 must not see. `history` holds the former plans, newest first.

    A version that they have seen stays visible, so that a rollback reaches them. `added` is in no former plan.
    """
    suspects: list[str] | None = None
    hidden: set[str] = set()
    for former in history:
        if suspects is None and (theirs := former.for_0_2_0()).stable:
            had = [signature_of(version) for version in (theirs.stable, *theirs.earlier)]
            suspects = [each for each in plan.versions if any(_breaks(signature_of(each), old) for old in had)]
        if suspects is not None:
            hidden |= set(suspects) & set(former.hidden)
            suspects = [each for each in suspects if each not in former.versions]
            if suspects in ([], [added]):
                break
    return tuple(version for version in plan.versions if version in hidden or version in (suspects or ()))


def _missing_inputs(new: Signature, old: Signature) -> list[Port]:
    """The inputs that `new` needs and that a game which calls `old` does not give."""
    given = {port.name: port.shape for port in old.required}
    return [port for port in new.required if port.name not in given or not port.fits(given[port.name])]


def _breaks(new: Signature, old: Signature) -> bool:
    """Whether a game that calls `old` has the inputs for `new`, and would then miss an output."""
    return not _missing_inputs(new, old) and new.lacks_outputs(old.game_outputs) is not None


def builds_left_behind(version: str, before: ReleasePlan, after: ReleasePlan, signature_of: SignatureOf) -> list[str]:
    """A sentence for each kind of build that will not follow `version`."""
    new, sentences = signature_of(version), []
    for former in dict.fromkeys(each for each in (before.stable, *before.earlier) if each and each != version):
        old = signature_of(former)
        if reason := new.lacks_outputs(old.game_outputs):
            builds = f"Builds that have had the outputs of version {former[:12]} will not follow, since {reason}."
        elif missing := _missing_inputs(new, old):
            needs = f"the input {missing[0].name!r} with shape {list(missing[0].shape)}"
            builds = (
                f"Builds that give only the inputs of version {former[:12]} will not follow, since it needs {needs}."
            )
        else:
            continue
        kept = former in after.versions
        sentences.append(f"{builds} {'They keep that version.' if kept else 'That version is no longer released.'}")
    return sentences
