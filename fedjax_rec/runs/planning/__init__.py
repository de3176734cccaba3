"""From arguments to a simulator, or to a refusal."""
