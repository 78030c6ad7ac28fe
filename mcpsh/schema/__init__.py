"""What a script offers: its entries and their schemas. Nothing here starts a process or waits."""
