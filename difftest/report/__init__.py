"""The HTML report of a campaign."""

from .page import write_report

__all__ = ["write_report"]
