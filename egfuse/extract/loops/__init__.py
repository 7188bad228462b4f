"""Turns the terms of one kernel into a loop body, and analyses its accesses and its work."""
