"""Expiry and the archive in production: readers, races, workers, copies and damage."""
