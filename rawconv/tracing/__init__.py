"""Launches as plain records, whoever made them: where they come from, and what is done with them."""
