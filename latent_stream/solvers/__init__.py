"""From passes over the data to fitted components."""
