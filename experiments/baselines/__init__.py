"""Other methods, to run beside ours."""
