"""Opening a trace file."""

import gzip
import zlib
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit


def read_text(path: Path, encoding: str) -> str:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limits.TRACE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise Invalid(f"cannot read {path}: {cause}") from None
    if len(content) > limits.TRACE_BYTES:
        raise OverLimit(f"{path} is over {limits.TRACE_BYTES >> 20} MiB; replay a part of it")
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
