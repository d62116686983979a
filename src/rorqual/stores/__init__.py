"""The tiers of the cache that outlive an engine: a directory, a shared server, and exported conversations.

They hold bytes under keys, and know nothing of tensors. Nothing here imports torch.
"""
