"""The text of a file, gzipped or not, in pieces that are whole lines."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from peerloom.datavault.tables.rows import Progress, RowError
from peerloom.netflow.base.errors import UsageError

LINE_LENGTH_MAX = 64 * 2**20  # The largest sample and its final observation, as text.
_PIECE_LENGTHS = (2**10, 2**13, 2**16, 2**19, 2**21)  # Small at first, as a CSV file's first rows are slow to read.


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its own ending."""
    return itertools.chain.from_iterable(io.StringIO(piece, newline="") for piece in pieces)


def _line_breaks(text: str) -> int:
    return text.count("\n") or text.count("\r")


def read_text(path: Path, encoding: str, progress: Progress) -> Iterator[str]:
    size, number = max(path.stat().st_size, 1), 1  # That of the next piece's first line.
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        try:
            # Bytes that do not decode are kept until their line is reached, so that the error can name it.
            text = io.TextIOWrapper(data, encoding, errors="surrogateescape", newline="")
        except LookupError:
            raise UsageError(f"{encoding!r} is not a known text encoding") from None
        try:
            for length in itertools.chain(_PIECE_LENGTHS, itertools.repeat(_PIECE_LENGTHS[-1])):
                if not (start := text.read(length)):
                    break
                piece = start + text.readline(LINE_LENGTH_MAX + 1)
                last = max(start.rfind("\n"), start.rfind("\r")) + 1
                if len(piece) - last > LINE_LENGTH_MAX:
                    number += _line_breaks(start)
                    raise RowError(number, f"it is longer than the limit of {LINE_LENGTH_MAX:,} characters")
                if not piece.isascii():
                    piece.encode()
                progress(file.tell() / size)
                yield piece
                number += _line_breaks(piece)
        except UnicodeError as error:
            number += _line_breaks(error.object[: error.start]) if isinstance(error, UnicodeEncodeError) else 0
            name = encoding.upper().removesuffix("-SIG")
            problem = f"it is not {name} text; name the file's encoding with --encoding, such as cp1252 or utf-16"
            raise RowError(number, problem) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise RowError(number, f"the gzip file is damaged or cut short: {error}") from None
