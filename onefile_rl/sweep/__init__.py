"""`onefile-rl sweep`: many runs over the cores."""
