"""Kernel sources, and the code that compiles and launches them. Nothing else imports a compiler."""
