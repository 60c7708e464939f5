"""What the process runs on: memory, files, ranks and random streams."""
