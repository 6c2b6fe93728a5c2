"""What a node tells other schedulers: its labels, and its NodeResourceTopology."""
