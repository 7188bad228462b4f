"""Schedules for the threads of a GPU, in which every thread runs the same program."""
