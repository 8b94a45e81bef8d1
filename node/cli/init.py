"""`peerloom init`."""

import tomllib
from pathlib import Path

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import FILE, json_option, printable, report


@click.command()
@click.argument("source", required=False)
@click.option("--gym", "env_id", metavar="ID", help="Take the fields from this Gymnasium or PettingZoo environment.")
@click.option("--sample", type=FILE, help="Take the fields from this JSON Lines, CSV, Parquet or D4RL file.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="peerloom.toml", show_default=True)
@click.option("--name", help="The project's name. By default, that of the output's folder.")
@click.option("--stream", default="play", show_default=True, help="The stream's name.")
@click.option("--model", default="bot", show_default=True, help="The model's name.")
@click.option("--encoding", default="utf-8-sig", help="Of a text sample file, if it is not UTF-8.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The mark that starts a fraction in a CSV file.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@json_option
def init(
    source: str | None,
    env_id: str | None,
    sample: Path | None,
    output: Path,
    name: str | None,
    stream: str,
    model: str,
    encoding: str,
    decimal: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a commented project file. SOURCE is a sample file if one has that name, and else as for --gym.

    \b
    Example:
      peerloom init
      peerloom init --gym CartPole-v1
      peerloom init --gym classic/connect_four-v3
      peerloom init --sample moves.jsonl
    """
    from peerloom.datavault.schema import parse_streams
    from peerloom.node.imports.scaffold.draft import blank_draft, project_text
    from peerloom.node.releases.model_checks import parse_models

    if sum(given is not None for given in (source, env_id, sample)) > 1:
        raise UsageError("give one environment or one sample file")
    if source is not None:
        env_id, sample = (None, Path(source)) if Path(source).exists() else (source, None)
    if output.exists() and not force:
        raise UsageError(f"{output} already exists; give --force to replace it")
    if env_id is not None:
        from peerloom.node.imports.scaffold.from_gym import gym_draft

        draft = gym_draft(env_id, stream)
    elif sample is not None:
        from peerloom.datavault.tables import Dialect
        from peerloom.node.imports.scaffold.from_file import file_draft

        draft = file_draft(sample, stream, Dialect(encoding, decimal))
    else:
        draft = blank_draft(stream)
    text = project_text(name or output.absolute().parent.name[:128] or "game", draft, model)
    tables = tomllib.loads(text)
    parse_models(tables.get("models", {}), parse_streams(tables["streams"]))  # Refuses an impossible name.
    output.write_text(text, encoding="utf-8")
    fields = [field.name for field in draft.stream.fields]
    lines = [f"Wrote {output}, with the fields {', '.join(fields)}."]
    if draft.others:
        names = ", ".join(each.stream.name for each in (draft, *draft.others))
        lines = [f"Wrote {output}, with a stream and a model for each of {names}."]
    elif draft.inputs and draft.targets:
        lines.append(f"The model learns {', '.join(draft.targets)} from {', '.join(draft.inputs)}.")
    lines += [f"Left out {column}: {why}" for column, why in draft.left_out.items()]
    lines.append(f"Check it, then run: peerloom up {output} --home dev")
    summary = {"output": str(output), "stream": draft.stream.name, "fields": fields, "left_out": draft.left_out}
    report(summary, as_json, "\n".join(map(printable, lines)))
