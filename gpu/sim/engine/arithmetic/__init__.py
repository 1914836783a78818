"""Instructions that compute registers from registers."""
