"""The node's current state, and the only record of allocations."""
