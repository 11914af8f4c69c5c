"""The job queue's decisions. No network, disk or clock: news and the time in, effects out."""
