"""Each backend lists kernels, which say what they cannot serve and why, pick tiles, and run."""
