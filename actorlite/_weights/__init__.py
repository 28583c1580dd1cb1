"""Weight channels: whole versions of a model, from a trainer to its readers."""
