"""Attention to listed keys. One launch turns the lists into a block table, which any variant then reads."""
