"""Which of a command's URIs can be fetched."""

from urllib.parse import SplitResult, unquote, urlsplit

from prorata_core.errors import Invalid, Unsupported, quoted


def parse_uri(value: str) -> SplitResult:
    """Its scheme is file, http or https, and its path is unquoted."""
    value = value.strip()
    if value.startswith("/"):
        return SplitResult("file", "", value, "", "")
    try:
        source = urlsplit(value)
    except ValueError:
        raise Invalid(f"cannot fetch {quoted(value)}: it is not a URL") from None
    local = source.scheme == "file" and source.netloc in ("", "localhost")
    if not local and source.scheme not in ("http", "https"):
        what = f"{source.scheme}: URIs" if source.scheme else quoted(value)
        raise Unsupported(f"cannot fetch {what}; use http, https or an absolute path")
    return source._replace(path=unquote(source.path))
