"""The config's keys, types and defaults, as dataclasses. Nothing here imports torch."""
