"""The methods as LightningModules. A training step runs many iterations or trials."""
