"""Who may call which route, and load from which folder."""
