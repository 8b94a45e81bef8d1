"""Mean microseconds that MCAP's Python writer takes for a row, at its best compression: FILE ROW_BYTES ROWS."""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from time import perf_counter_ns, time_ns

from mcap.writer import CompressionType, Writer

data, size, count = Path(sys.argv[1]).read_bytes(), int(sys.argv[2]), int(sys.argv[3])
rows = [data[start : start + size] for start in range(0, len(data), size)]


def measure(compression):
    with tempfile.TemporaryFile() as file:
        writer = Writer(file, compression=compression)
        writer.start()
        channel, now, start = writer.register_channel("play", "raw", 0), time_ns(), perf_counter_ns()
        for row in itertools.islice(itertools.cycle(rows), count):
            writer.add_message(channel, now, row, now)
        return (perf_counter_ns() - start) / count / 1000


print(json.dumps(min(map(measure, CompressionType))))
