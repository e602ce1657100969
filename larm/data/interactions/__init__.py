"""Interaction managers turn tasks into scored groups of replies."""
