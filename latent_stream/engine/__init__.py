"""The plan, and the one driver that runs every pass over the data."""
