"""Appending at commit, and the metadata and ids that a caller gives its events."""
