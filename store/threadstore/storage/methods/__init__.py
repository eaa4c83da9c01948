"""The public methods of `Thread` and `Store`, by topic. They validate arguments and call an operation."""
