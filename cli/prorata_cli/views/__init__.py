"""The master's answers as tables and as JSON, where more than one command shows them."""
