"""Reads a script's comments, or a legacy server's JSON, into a `ScriptSpec`. Nothing here starts a process."""
