"""Which sequences run in each step. Plain data in, plain data out: nothing here uses torch."""
