"""PEFT's adapters on packed models, and merged into float checkpoints."""
