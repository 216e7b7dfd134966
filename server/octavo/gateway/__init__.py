"""The process that clients talk to: HTTP, text, admission, metrics and supervision."""
