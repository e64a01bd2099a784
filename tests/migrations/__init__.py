"""Seeded schema migrations against a running or stopped relay; see tests/migrations/run."""
