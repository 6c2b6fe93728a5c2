"""The built-in binders. All but `first-fit` are an objective handed to `search`."""
