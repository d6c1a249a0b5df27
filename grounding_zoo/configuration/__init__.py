"""The config schema, and the loading of configs from files, overrides and checkpoints."""
