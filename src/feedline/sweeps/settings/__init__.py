"""The settings that every sweep has, and reading them from YAML or from Python."""
