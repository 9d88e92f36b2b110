"""`onefile-rl report`: tables and plots of many runs."""
