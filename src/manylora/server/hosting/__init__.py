"""What the server keeps about its tenants' traffic: their rates, and the usage for their bills."""
