"""The thread operations, written once for both databases. `Store` and `Thread` are the public interface."""
