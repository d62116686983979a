"""Makes the conversations that teach the small model its skills."""
