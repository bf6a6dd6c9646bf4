"""The public attention functions. Each module says what one function's arguments mean; `function.py` runs them."""
