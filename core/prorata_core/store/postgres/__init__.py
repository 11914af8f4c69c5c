"""The stores in PostgreSQL, and the election of the master that writes them."""

from prorata_core.errors import Invalid

try:
    import psycopg  # noqa: F401
except ImportError:
    raise Invalid(
        "a store in PostgreSQL needs psycopg; "
        "run `pip install 'prorata[postgresql]'` on each machine that runs a master"
    ) from None
