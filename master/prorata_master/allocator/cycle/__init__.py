"""One round of offers, and when the next is due."""
