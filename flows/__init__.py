"""The jobs as Prefect flows. Importing this package turns Prefect's usage reporting off."""

import os

# Prefect reads these as it is imported, and servers and flow runs that we start inherit them.
os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
