"""How well a language model predicts a text, and how far it is from another model."""
