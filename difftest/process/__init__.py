"""Worker processes, in which work may crash or hang."""
