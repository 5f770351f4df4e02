"""Version differences and private APIs, by library."""
