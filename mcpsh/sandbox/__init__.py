"""Confines a script with Landlock and seccomp, or Seatbelt. Only a server that has a sandbox imports this."""
