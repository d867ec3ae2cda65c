"""`python -m latent_stream`."""

import sys

from latent_stream.cli import main

sys.exit(main())
