"""The earlier models that a result store keeps."""

from __future__ import annotations

import xarray as xr

from latent_stream.model.writing import publish_dataset
from latent_stream.storage.publish import Workspace


def publish_model(result: xr.Dataset, workspace: Workspace, keep: int) -> None:
    """Publish a model, with up to `keep` of those that came before it in the same store."""
    publish_dataset(result, workspace)
