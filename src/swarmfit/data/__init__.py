"""Reading, writing, splitting and preprocessing tables."""
