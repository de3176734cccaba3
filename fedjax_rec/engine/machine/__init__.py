"""The devices and the host."""
