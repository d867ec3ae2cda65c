"""Paths and URLs, locks, and safe publishing."""
