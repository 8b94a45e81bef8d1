"""The lines of a text file, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from peerloom.datavault.tables.rows import Progress, RowError
from peerloom.netflow.base.errors import UsageError

LINE_LENGTH_MAX = 64 * 2**20  # The largest sample and its final observation, as text.


def read_lines(path: Path, encoding: str, progress: Progress) -> Iterator[str]:
    """Each line with its own ending."""
    size, number = max(path.stat().st_size, 1), 0
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        try:
            # Bytes that do not decode are kept until their line is reached, so that the error can name it.
            text = io.TextIOWrapper(data, encoding, errors="surrogateescape", newline="")
        except LookupError:
            raise UsageError(f"{encoding!r} is not a known text encoding") from None
        try:
            while line := text.readline(LINE_LENGTH_MAX + 1):
                number += 1
                if len(line) > LINE_LENGTH_MAX:
                    raise RowError(number, f"it is longer than the limit of {LINE_LENGTH_MAX:,} characters")
                if not line.isascii():
                    line.encode()
                if number % 1024 == 0 or len(line) > 2**16:
                    progress(file.tell() / size)
                yield line
        except UnicodeError:
            name = encoding.upper().removesuffix("-SIG")
            problem = f"it is not {name} text; name the file's encoding with --encoding, such as cp1252 or utf-16"
            raise RowError(max(number, 1), problem) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise RowError(number + 1, f"the gzip file is damaged or cut short: {error}") from None
