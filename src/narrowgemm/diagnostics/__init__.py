"""What `narrowgemm check`, `doctor` and `explain` find out about a device."""
