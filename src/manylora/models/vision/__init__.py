"""What the families with a vision tower share. Each tower itself is in its family's file."""
