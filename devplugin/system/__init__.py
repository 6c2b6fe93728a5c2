"""The host's files: those that people give us, and those that we write."""
