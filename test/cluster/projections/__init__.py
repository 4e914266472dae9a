"""Projections in production: locks, failures, cost, several workers and rebuilds."""
