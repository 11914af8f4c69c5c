"""The log file of a long-lived process."""

import logging
from collections.abc import Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FILE_BYTES = 32 << 20
_OLD_FILES = 3


class _LogFile(RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The base class formats each record twice and stats the file, which adds up."""
        return self.stream is not None and self.stream.tell() >= self.maxBytes


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Every line can be found by its time and source, also in a record of several."""
        prefix = f"{self.formatTime(record)} {record.levelname} {record.name} "
        return prefix + record.message.replace("\n", "\n" + prefix)


def log_lines(logger: logging.Logger, lines: Sequence[str]) -> None:
    """As one record, since each costs about as much as the deciding of a launch."""
    if lines:
        logger.info("\n".join(lines))


def log_to(path: Path) -> None:
    """Send every logger below `prorata` to `path`, and nowhere else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, encoding="utf-8")
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("prorata")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
