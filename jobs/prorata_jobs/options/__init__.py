"""The options of a job as users type them: as flags, in a file, or in Ray's metadata."""
