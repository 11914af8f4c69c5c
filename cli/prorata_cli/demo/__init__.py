"""`prorata demo`: three teams share a scratch cluster, and their tasks say who got what."""
