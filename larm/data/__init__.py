"""Tasks: reading, checking and splitting them, and scoring replies to them."""
