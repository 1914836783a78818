"""Checks many generated modules in parallel, and keeps one entry for each fault that they show."""

from .coordinator import run_campaign
from .journal import open_campaign
from .settings import Settings
from .summary import Report
from .tasks import check_one

__all__ = ["Report", "Settings", "check_one", "open_campaign", "run_campaign"]
