"""Whether a running cluster can take other settings, or another version, and end no task."""
