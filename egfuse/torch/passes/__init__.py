"""Rewrites of PyTorch's graphs that choose library calls, layouts and saved values, none of which a fusion sees.

`convolutions` works on Dynamo's graph, so that PyTorch derives the gradients. The others work on ATen graphs.
"""
