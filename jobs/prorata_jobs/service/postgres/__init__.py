"""The working directories and the archive of output in PostgreSQL, where the next leader is."""
