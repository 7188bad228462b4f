"""Schedules for the CPU, where a team is one thread and what a GPU spreads over threads is a loop."""
