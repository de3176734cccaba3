"""The devices and the host, and every number that depends on them."""
