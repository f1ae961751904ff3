"""Running turns in the background, with no HTTP in it."""
