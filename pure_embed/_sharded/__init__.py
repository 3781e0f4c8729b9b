"""Where tables go, and how sharded states are made, joined and stored."""
