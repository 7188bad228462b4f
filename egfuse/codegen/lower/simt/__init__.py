"""Lowers the schedules for the threads of a GPU."""
