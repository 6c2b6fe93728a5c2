"""The programs that an operator runs beside the plugin, or before it."""
