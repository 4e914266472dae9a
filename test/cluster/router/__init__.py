"""Tests of eventloom_router."""
