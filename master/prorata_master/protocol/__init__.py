"""The master's protocol state: an event and the time go in, effects come out."""
