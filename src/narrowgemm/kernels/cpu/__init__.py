"""The CPU's kernels, compiled by the machine's C compiler at first use. Their C is in source/."""
