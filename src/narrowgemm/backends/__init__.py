"""Each backend lists its kernels. A kernel says what it cannot serve and why, picks tiles, and runs."""
