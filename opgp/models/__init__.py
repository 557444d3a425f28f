"""Models with learned noise, and their files."""
