"""The `narrowgemm` command."""
