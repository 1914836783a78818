"""Checks many generated modules in parallel, and keeps one entry for each fault that they show."""

from .coordinator import run_campaign
from .journal import open_campaign
from .settings import Settings

__all__ = ["Settings", "open_campaign", "run_campaign"]
