"""Kernel emitters: one per dominant op, over the element code of `lower`."""
