"""The model's operations. Each module here holds plain PyTorch *twins*, which are the definition and the CPU path.

`cuda/` has a tuned version of each, with the same signature. Activations come in the model's dtype and leave in it;
the work in between is fp32. `table.py` gathers either kind into the set that a model is handed.
"""
