"""Converters for other products' exports, one module per product. They perform no I/O."""
