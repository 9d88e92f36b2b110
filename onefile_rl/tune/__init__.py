"""`onefile-rl tune`: a search for good settings."""
