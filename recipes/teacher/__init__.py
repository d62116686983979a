"""Has a small instruction-tuned Llama write the chat and prose that the bundled model learns from."""
