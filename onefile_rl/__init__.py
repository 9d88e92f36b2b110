"""What the scripts' optional flags need, and the `onefile-rl` command."""
