"""Reading the file that `prorata submit` is given."""
