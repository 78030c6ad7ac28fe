"""What tells an operator about calls, beside the log. Each module is imported only when it is asked for."""
