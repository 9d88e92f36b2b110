"""What a run folder holds, read without the script that wrote it."""
