"""The engine's speed beside its floor: the time that the device's memory and arithmetic alone would take."""
