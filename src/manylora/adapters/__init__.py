"""From PEFT's files to one canonical form, and from there to pages."""
