"""Row rules: as data, how they are traced to that, and the built-in ones."""
