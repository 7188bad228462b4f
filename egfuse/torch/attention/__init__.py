"""`scaled_dot_product_attention` and `flex_attention` as products and a softmax, which the rules then fuse.

`terms` writes both passes in ATen ops, and `sdpa` and `flex` bring each function's arguments into that form.
`choice` weighs the terms against PyTorch's own kernels, and `calls` makes the exchange in Dynamo's graph.
Before that, `known_masks` takes the constant masks out of the calls.
"""
