"""The `prorata` command."""
