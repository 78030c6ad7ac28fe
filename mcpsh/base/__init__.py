"""What every layer needs: errors, text, JSON, the redactor and the log."""

__version__ = "0.3.0"
