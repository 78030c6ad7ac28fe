"""Loads scripts, and keeps each one loaded through reloads and the deaths of its shell."""
