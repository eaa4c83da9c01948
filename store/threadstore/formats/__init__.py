"""What each wire format calls roles, calls, results, text and media."""
