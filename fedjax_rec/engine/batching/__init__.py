"""Many clients at once: their flat arrays, and the order in which a round visits them."""
