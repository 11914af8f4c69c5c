"""URLs as their owners wrote them. A signature covers the very bytes, so none is encoded anew."""

import string
from urllib.parse import quote, urlsplit

from yarl import URL


def as_given(url: str) -> URL:
    """Only what no request line can hold is encoded: spaces, controls and non-ASCII text."""
    parts = urlsplit(url)
    path, query = (
        quote(part, safe=string.punctuation, errors="surrogateescape")
        for part in (parts.path, parts.query)
    )
    authority = URL(url).raw_authority
    return URL.build(
        scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True
    )
