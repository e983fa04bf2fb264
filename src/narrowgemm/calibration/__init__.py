"""Rounds a model's weights so that its output changes least, given batches that it runs on."""
