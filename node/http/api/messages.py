"""The bodies of requests and answers. The OpenAPI document is made from these types, descriptions included."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from peerloom.datavault.batch import End

WAIT_MAX_S = 3600

Name = Annotated[str, Meta(min_length=1, max_length=256)]
VersionHash = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Timeout = Annotated[float, Meta(ge=0, le=WAIT_MAX_S, description="Seconds to wait at most.")]
Values = Annotated[
    dict[str, Any],
    Meta(description="By name. An array is nested lists, one flat list, or little-endian bytes (base64 in JSON)."),
]
Columns = Annotated[dict[str, Any], Meta(description="By name, each with one value for each sample.")]


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt key is refused: ignored, a misspelt `player` would erase everyone."""


class Consent(Body):
    """Without consent nothing is recorded, and nothing recorded earlier is sent."""

    consent: bool


class Ticket(Body):
    """An upload ticket from the studio's login."""

    ticket: Annotated[str, Meta(max_length=512)] | None


class Record(Body):
    """Samples of one episode. If any value does not fit, nothing is recorded."""

    stream: Name
    episode: Annotated[
        Name | None, Meta(description="Any name that no other open episode has. Without it, this is a whole episode.")
    ] = None
    sequence: Annotated[
        int | None, Meta(description="Counts the episode's requests. One that is sent again has no effect.")
    ] = None
    player: Annotated[Name | None, Meta(description="For a server. The name stays on this machine.")] = None
    bot: Annotated[bool | None, Meta(description="Whether a bot plays, from these samples on.")] = None
    versions: Annotated[
        dict[Name, VersionHash | None], Meta(description="By model: what the engine ran itself for these samples.")
    ] = msgspec.field(default_factory=dict)
    samples: list[Values] = msgspec.field(default_factory=list)
    columns: Columns = msgspec.field(default_factory=dict)
    outcome: Values = msgspec.field(default_factory=dict)
    end: End | None = None
    final: Annotated[dict[str, Any], Meta(description="What was seen after the last sample. It needs `end`.")] = (
        msgspec.field(default_factory=dict)
    )


class Recorded(msgspec.Struct):
    samples: Annotated[int, Meta(description="How many the request held.")]
    kept: Annotated[bool, Meta(description="False if any was dropped, for want of consent or room.")]
    ignored: Annotated[list[str], Meta(description="The undeclared names, whose values were dropped.")]
    repeated: bool = False


class Infer(Body):
    """One sample in `inputs`, or many in `columns`."""

    inputs: Values | None = None
    columns: Columns | None = None
    player: Annotated[Name | None, Meta(description="Whose carried state and memory to use.")] = None
    episode: Annotated[Name | None, Meta(description="State that was carried under another name is dropped.")] = None
    players: Annotated[list[Name] | None, Meta(description="With `columns`, each sample's `player`.")] = None
    episodes: Annotated[list[Name] | None, Meta(description="With `players`, each sample's `episode`.")] = None
    reset: Annotated[bool, Meta(description="Zero the carried state first.")] = False
    fallback: Annotated[
        bool, Meta(description="The game has a fallback: when the model should not answer, `outputs` is null.")
    ] = False


class Act(Infer):
    """As for `infer`, with the action drawn from the policy."""

    temperature: Annotated[float, Meta(description="1 plays as in training, and 0 gives the likeliest action.")] = 1.0
    seed: Annotated[
        int | list[int] | None, Meta(description="The same seed and inputs give the same draw. Or one for each sample.")
    ] = None


class Inferred(msgspec.Struct):
    version: str | None
    outputs: dict[str, Any] | None
    reason: Annotated[str | None, Meta(description="Why the model does not answer, or is in doubt.")]


class Remember(Body):
    """One `sample`, or many in `columns`. The values are numbers, or lists of them."""

    sample: dict[str, Any] | None = None
    columns: Columns | None = None
    player: Name | None = None


class Remembered(msgspec.Struct):
    kept: Annotated[bool, Meta(description="False if the disk refused it.")]


class Recalled(msgspec.Struct):
    columns: Columns


class Generate(Body):
    """One level or character, from a model whose task is `levels` or `characters`."""

    prompt: str = ""
    seed: Annotated[int | None, Meta(description="The same request and version give the same level.")] = None
    keep: Annotated[
        str | list[str | list[int]] | dict[str, str | int] | None,
        Meta(
            description="A level to edit: rows of text with `?`, or of tile numbers with -1, in the cells to fill. "
            "Or the record of a character to change."
        ),
    ] = None
    inputs: Annotated[dict[str, float], Meta(description="The player's context.")] = msgspec.field(default_factory=dict)


class Generated(msgspec.Struct, kw_only=True):
    """A level has `grid` and `rows`, and a character has `record` and `sprite`."""

    grid: list[list[int]] | msgspec.UnsetType = msgspec.UNSET
    rows: list[str] | msgspec.UnsetType = msgspec.UNSET
    record: dict[str, str | int] | msgspec.UnsetType = msgspec.UNSET
    sprite: Annotated[str | None, Meta(description="A PNG file, in base64.")] | msgspec.UnsetType = msgspec.UNSET
    prompt: str
    understood: Annotated[list[str], Meta(description="What was read from the prompt, in the game's words.")]
    unknown_words: Annotated[list[str], Meta(description="The words that had no effect.")]
    problems: Annotated[list[str], Meta(description="Contradictions, and wishes that the game cannot express.")]
    seed: int
    version: str


class ModelState(msgspec.Struct):
    version: Annotated[str | None, Meta(description="The hash of the version in force, if one has arrived.")]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    state: Annotated[dict[str, str], Meta(description="Inputs that take an output of the previous call.")]


class Running(Body):
    """The version of a model that the engine runs itself, or null while its own logic plays."""

    version: VersionHash | None


class ValueQuery(Body):
    default: Annotated[Any, Meta(description="The answer while there is no value, or only one of another type.")] = None


class ValueAnswer(msgspec.Struct):
    value: Any


class Flush(Body):
    """Wait until all that was recorded, in open episodes too, is acknowledged."""

    timeout: Timeout = 30.0


class Forget(Body):
    """Erase one named `player`, or `everyone` who played here. Where players have no names, give neither."""

    player: Name | UnsetType = UNSET  # Not None: a game's unset variable must not erase everyone.
    everyone: bool = False
    timeout: Timeout = 30.0


class Finished(msgspec.Struct):
    done: Annotated[bool, Meta(description="False after the timeout. The work goes on.")]


class Forgotten(Finished):
    found: Annotated[bool | None, Meta(description="False if nothing was ever recorded here. Null unless done.")] = None


class PlayerQuery(Body):
    """One named player or, with none, the player of this machine."""

    player: Name | None = None


class ErasureCode(msgspec.Struct):
    code: Annotated[str, Meta(description="For the player to keep. The studio erases their play with it.")]


class Problem(msgspec.Struct):
    error: Literal[
        "invalid", "unauthorized", "browser", "wrong_host", "not_found", "too_large", "no_model", "storage"
    ]  # fmt: skip
    message: str
    field: str | None = None
    row: int | None = None
