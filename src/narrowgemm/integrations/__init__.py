"""Code that needs another library, which is an extra."""
