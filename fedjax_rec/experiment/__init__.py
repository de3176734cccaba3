"""From a configuration to a result, and to the folder that stores it."""
