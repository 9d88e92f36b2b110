"""`onefile-rl check`: is this script right, and is this env fit to train on?"""
