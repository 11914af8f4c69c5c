"""Who holds what, who wants what, and the fair order between them."""
