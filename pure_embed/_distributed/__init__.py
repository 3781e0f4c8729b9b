"""Plans which ranks hold each table, and makes, gathers, saves and loads sharded states."""
