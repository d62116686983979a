"""The training kernels: fused forward and backward passes on float weights and caches, in Triton.

Each has the signature of its twin. None waits for the device, and none adds floats in an order that can vary.
"""
