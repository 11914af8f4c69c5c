"""Resources, which have an identity, and quantities, which are bare amounts."""

from prorata_core.resources.collection import Amount, Resources
from prorata_core.resources.identity import DiskSource, Kind, Reservation, Volume
from prorata_core.resources.notation import format_resources, parse_resources
from prorata_core.resources.quantities import Quantities
from prorata_core.resources.ranges import Ranges

__all__ = [
    "Amount",
    "DiskSource",
    "Kind",
    "Quantities",
    "Ranges",
    "Reservation",
    "Resources",
    "Volume",
    "format_resources",
    "parse_resources",
]
