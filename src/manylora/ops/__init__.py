"""Each operation in plain torch and as a fast kernel."""
