"""What a caller hands to a product: operands, groups and an epilogue."""
