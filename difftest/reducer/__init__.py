"""Shrinks a failing run to a small one that fails alike."""
