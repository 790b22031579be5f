"""Model names, downloads, and the store of what was downloaded or converted."""
