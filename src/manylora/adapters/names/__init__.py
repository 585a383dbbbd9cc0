"""What an adapter may be called, and where names are saved or found."""
