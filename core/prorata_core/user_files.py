"""Reading a file that a user has named, which may be the wrong one and of any size."""

from pathlib import Path

from prorata_core.errors import Invalid, OverLimit


def read_user_file(path: Path, most_bytes: int, what: str) -> bytes:
    """`what` says what the file should be, such as "a token"."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > most_bytes:
        raise OverLimit(f"{path} is over {most_bytes >> 20} MiB; is it {what}?")
    return content
