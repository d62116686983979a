"""The trainer. It runs the model that serves, on packed documents and with kernels that have backward passes."""
