"""The recipes that rebuild the bundled model. Run them from the repository root, as `python -m recipes.NAME`."""
