"""States for serving: frozen, and in fewer bits."""
