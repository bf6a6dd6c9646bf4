"""Which program takes which work tile."""
