"""Where weights come from: checkpoints on disk or on the Hugging Face Hub, and synthetic models."""
