"""The job queue, which is an ordinary framework. Its users import `prorata_sdk.jobs`."""
