"""Described machines: the built-in ones, and the files that describe one."""
