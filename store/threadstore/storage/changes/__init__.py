"""Live changes: the stamps that writes leave, and the watchers that poll them."""
