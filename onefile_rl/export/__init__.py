"""`onefile-rl export`: a policy as one file that needs none of this project."""
