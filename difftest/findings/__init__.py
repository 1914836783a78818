"""Failures as they are kept on disk: records, scripts and pictures."""
