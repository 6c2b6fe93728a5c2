"""One folder for each protocol by which containers get devices. They do not know each other."""
