"""How the log's records are written to standard error: as text, or as JSON lines."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
logger = logging.getLogger("manylora")


class JsonLines(logging.Formatter):
    """One object for each record. A request's record brings `fields`, which join the object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)  # in ASCII, so that nothing in a client's text can end the line


def log_to_stderr(log_format: LogFormat = "text", prefix: str = "") -> None:
    """Write manylora's log to standard error, from level INFO up.

    In the text format, `prefix` starts each message. Under torchrun it names the rank.
    """
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(JsonLines())
        # Python's warnings, and those of libraries, would be lines of text among the objects.
        logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)
    else:
        layout = f"%(asctime)s %(levelname)s {prefix}%(message)s"
        handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
