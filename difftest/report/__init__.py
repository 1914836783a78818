"""What a campaign has come to, and its HTML page."""

from .page import write_report

__all__ = ["write_report"]
