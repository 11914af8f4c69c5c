"""Users' regular expressions. They are RE2's, so that none can take long to match."""

import re2

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted

_QUIET = re2.Options()
_QUIET.log_errors = False


def checked_regex(pattern: str) -> str:
    if len(pattern) > limits.REGEX_LENGTH:
        raise OverLimit(f"a regular expression may have {limits.REGEX_LENGTH:,} characters")
    try:
        re2.compile(pattern, _QUIET)
    except re2.error:
        raise Invalid(f"{quoted(pattern)} is not a regular expression; use RE2's syntax") from None
    return pattern
