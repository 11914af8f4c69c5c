"""Putting a cluster on Ray, keeping it in step with Ray's nodes, and taking it off again."""
