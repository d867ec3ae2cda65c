"""`python -m latent_stream`."""

from latent_stream.cli import run

run()
