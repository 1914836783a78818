"""Made-up arguments for a module that comes without any."""
