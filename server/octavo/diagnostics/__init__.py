"""What Octavo tells people: errors, log lines and progress."""
