"""Many clients at once: size classes, storage, cohorts and devices."""
