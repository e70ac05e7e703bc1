"""The sizes that a model is planned for: those that the user gave, and those that follow from its axes."""
