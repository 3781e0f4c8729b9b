"""Makes states for serving, which are frozen and may be stored in fewer bits."""
