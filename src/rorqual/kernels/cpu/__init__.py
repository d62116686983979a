"""The operations for serving on a CPU, in fp32 and without gradients.

A small model's step is thousands of operations on a few hundred numbers each, and NumPy starts one in a third of
PyTorch's time. So these work on NumPy's views of the tensors, and keep no copy of any weight or record.

There is one pool of threads, PyTorch's, and only large products use it. NumPy's would fight it for the cores, so no
product that NumPy is given is large enough for its BLAS to share out.
"""
