"""Runs: attempts to answer, which belong to a thread and outlive the connection that started them."""
