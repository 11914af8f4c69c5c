"""What every part of prorata shares: resources, role paths, settings and the wire format."""

__version__ = "0.2.0"
