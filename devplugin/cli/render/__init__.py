"""Reports for people. Only these modules import `rich`."""
