"""One call, from its arguments to its result. `call.py` has the whole path."""
