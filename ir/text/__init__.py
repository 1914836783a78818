"""HLO text: its scanner, parser and printer."""
