"""Divides the chosen terms into kernels, and gives the values between them their buffers."""
