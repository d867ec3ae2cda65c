"""Plots of a result, as Matplotlib figures or as one HTML page."""

from latent_stream.report.page import write_report
from latent_stream.report.sections import figures

__all__ = ["figures", "write_report"]
