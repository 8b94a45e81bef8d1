"""The daemon's log, on standard error.

Our own messages never name a player's address. A library's message or a traceback might, so IP addresses are
blanked in those.
"""

import datetime
import json
import logging
import re
import sys

_IP4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")
_IP6 = re.compile(r"(?<![\w:])[0-9a-f:]{0,39}(::|(:[0-9a-f]{1,4}){7})[0-9a-f:]{0,45}(?!\w)", re.IGNORECASE)


def without_addresses(text: str) -> str:
    return _IP6.sub("[address]", _IP4.sub("[address]", text))


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        entry = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message if record.name.startswith("peerloom.") else without_addresses(message),
        }
        if record.exc_info:
            entry["traceback"] = without_addresses(self.formatException(record.exc_info))
        if self._as_json:
            return json.dumps(entry)
        line = f"{entry['time']} {entry['level']:7} {json.dumps(entry['message'], ensure_ascii=False)[1:-1]}"
        return f"{line}\n{entry['traceback']}" if record.exc_info else line


def start_logging(form: str = "auto", level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(as_json=form == "json" or (form == "auto" and not sys.stderr.isatty())))
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("peerloom").setLevel(level.upper())
