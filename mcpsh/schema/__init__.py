"""Builds, publishes and checks the JSON Schemas of arguments and results. Nothing here starts a process or waits."""
