"""The log file of a long-lived process."""

import logging
import shutil
import sys
from collections.abc import Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FILE_BYTES = 32 << 20
_LEAST_FILE_BYTES = 64 << 10
# On a small disk, the twelve files of three processes take under a twentieth of it.
_FILES_PER_DISK = 256
_OLD_FILES = 3


class _LogFile(RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The base class formats each record twice and stats the file, which adds up."""
        return self.stream is not None and self.stream.tell() >= self.maxBytes

    def handleError(self, record: logging.LogRecord) -> None:
        """A line that the disk refuses is dropped. Its traceback would only fill another log."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Every line can be found by its time and source, also in a record of several."""
        prefix = f"{self.formatTime(record)} {record.levelname} {record.name} "
        return prefix + record.message.replace("\n", "\n" + prefix)


def log_lines(logger: logging.Logger, lines: Sequence[str]) -> None:
    """Log the lines as one record, since a record costs about as much as deciding a launch."""
    if lines:
        logger.info("\n".join(lines))


def log_to(path: Path) -> None:
    """Send every logger below `prorata` to `path`, and nowhere else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    share = shutil.disk_usage(path.parent).total // _FILES_PER_DISK
    file_bytes = min(max(share, _LEAST_FILE_BYTES), _FILE_BYTES)
    handler = _LogFile(
        path, maxBytes=file_bytes, backupCount=_OLD_FILES, encoding="utf-8", delay=True
    )
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("prorata")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
