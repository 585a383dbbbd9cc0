"""Who runs next, and what each page of the pool holds."""
