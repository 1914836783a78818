"""Code that runs in a worker process, perhaps under another Python. None of it imports hlocheck."""
