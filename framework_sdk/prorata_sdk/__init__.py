"""Write frameworks, providers and clients for prorata."""
