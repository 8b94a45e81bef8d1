"""`peerloom data compare`."""

from pathlib import Path
from typing import Any

import click

from peerloom.node.cli.common import home_option, json_option, printable, report, require_trainer_extra
from peerloom.node.cli.progress import progress_bar
from peerloom.trainer.cli.scores import score_table


def _text(result: dict[str, Any]) -> str:
    a, b, benchmark = result["a"], result["b"], result["benchmark"]
    where = benchmark["version"] if benchmark["whole"] else f"the held-out episodes of {benchmark['version']}"
    budget = f"{result['steps']} steps, {result['seeds']} seeds"
    lines = [f"{result['model']}, {budget}, on {where} ({benchmark['samples']:,} samples)"]
    lines += score_table([(side["version"], side["scores"]) for side in (a, b)], result["difference"])
    lines.append(
        f"Higher is better, and intervals are 95%. {b['version']} against {a['version']}: {result['verdict']}."
    )
    if result["left_out"]:
        lines.append(
            f"Version {result['left_out']} leaves out the {len(result['flagged'])} shards that {b['version']} added."
        )
    elif result["flagged"]:
        lines.append(f"Flagged: the {len(result['flagged'])} shards that {b['version']} added. --leave-out drops them.")
    return "\n".join(map(printable, lines))


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--model", help="The model to train. Needed when the project trains several.")
@click.option("--benchmark", metavar="VERSION", help="By default the model's, or else the held-out episodes of A.")
@click.option("--steps", type=click.IntRange(1, 10**8), default=1000, show_default=True, help="For each run.")
@click.option("--seeds", type=click.IntRange(1, 100), default=3, show_default=True, help="Runs on each version.")
@click.option("--leave-out", is_flag=True, help="If B is worse, make a version without the shards that it added.")
@home_option
@json_option
def compare(
    a: str,
    b: str,
    model: str | None,
    benchmark: str | None,
    steps: int,
    seeds: int,
    leave_out: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Train on two dataset versions with the same budget, and score both on one benchmark.

    \b
    Example:
      peerloom data compare v3 v4 --benchmark trusted --home studio
    """
    require_trainer_extra()
    from peerloom.netflow.base.cid import cid_text
    from peerloom.node.releases.model_spec import trained_model
    from peerloom.node.studio import Studio
    from peerloom.trainer.tasks.example_task import load_example_task
    from peerloom.trainer.training.scheduler import leave_cores_free
    from peerloom.trainer.user_code import project_folder_of

    leave_cores_free()
    with Studio(home) as studio:
        catalog, (name, spec) = studio.catalog, trained_model(studio.trust_store.current, model)
        catalog.refresh()
        names = catalog.version(a).name, catalog.version(b).name
        from peerloom.trainer.training.compare import compare_versions

        with progress_bar("Training") as progress:
            found = compare_versions(
                catalog,
                load_example_task(name, spec, catalog.stream(spec.stream), project_folder_of(studio)),
                names,
                benchmark=benchmark,
                steps=steps,
                seeds=seeds,
                on_progress=progress,
            )
        result = {"model": name, **found, "left_out": None}
        if leave_out and (flagged := set(found["flagged"])):
            cids = [cid for _, cid, _ in catalog.listing(spec.stream) if cid_text(cid) in flagged]
            result["left_out"] = catalog.exclude(cids, f"Leave out what {names[1]} added to {names[0]}").name
    report(result, as_json, _text(result))
