"""What is installed: the dispatcher's contents and each target's support table."""
