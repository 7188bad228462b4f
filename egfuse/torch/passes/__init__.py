"""Rewrites of PyTorch's graphs that choose library calls, layouts and saved values, none of which a fusion sees.

`attention` and `convolutions` work on Dynamo's graph, so that PyTorch picks the kernels and derives the gradients.
`layouts`, `products`, `recomputing` and `saving` work on ATen graphs. What simplifies a fusion's own terms is a rule.
"""
