"""One self-contained HTML page that shows where a model's memory goes."""

from eopt.report.page import render

__all__ = ["render"]
