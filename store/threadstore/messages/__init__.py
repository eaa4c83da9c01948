"""Messages as plain data: the envelope, JSON, versions, the prefix hash and reconciling."""
