"""Labelled stores seen as rows and columns."""
