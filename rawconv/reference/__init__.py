"""Host references and their error bounds."""
