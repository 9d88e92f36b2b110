"""The `onefile-rl` command: work on many runs, or on finished ones. The scripts never import it."""
