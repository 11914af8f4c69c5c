"""Opening a trace file."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit


def read_text(path: Path, encoding: str) -> str:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            chunks = iter(lambda: file.read(limits.TRACE_LINE_BYTES), b"")
            content = b"".join(_within_limits(path, chunks))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise Invalid(f"cannot read {path}: {cause}") from None
    try:
        return content.decode(encoding)
    except LookupError:
        raise Invalid(f"there is no encoding {encoding!r}; try utf-16 or cp1252") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Invalid(
            f"{path}, line {line}: this is not {error.encoding} text; "
            "save it as UTF-8, or give --encoding, such as utf-16 or cp1252"
        ) from None


def _within_limits(path: Path, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Refuses as soon as a limit is passed. No chunk is longer than a line may be."""
    size = lines = unended_bytes = 0
    for chunk in chunks:
        ends = chunk.replace(b"\r", b"\n")
        if unended_bytes + len(ends.partition(b"\n")[0]) > limits.TRACE_LINE_BYTES:
            raise OverLimit(
                f"{path}, line {lines + 1}: it is over {limits.TRACE_LINE_BYTES >> 20} MiB long; "
                "a trace has a line for each job"
            )
        unended_bytes = len(ends.rpartition(b"\n")[2]) + (b"\n" not in ends) * unended_bytes
        size += len(chunk)
        lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
        if size > limits.TRACE_BYTES or lines > limits.TRACE_LINES:
            raise OverLimit(
                f"{path} is over {limits.TRACE_BYTES >> 20} MiB or {limits.TRACE_LINES:,} lines; "
                "replay a part of it"
            )
        yield chunk
