"""Where the facts come from. Nothing here judges, and nothing writes."""
