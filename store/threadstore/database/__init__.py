"""Database drivers, tables and migrations. This layer does not depend on thread operations."""
