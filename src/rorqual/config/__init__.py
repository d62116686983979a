"""The model's config, its validation, and each layer's role. Nothing here imports torch."""

from rorqual.config.architecture import Config, Role, RopeScaling, VisionConfig

__all__ = ["Config", "Role", "RopeScaling", "VisionConfig"]
