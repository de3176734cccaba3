"""Layers of settings, merged and checked."""
