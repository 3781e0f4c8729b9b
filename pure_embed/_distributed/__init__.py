"""Where tables go among ranks, and how sharded states are made, joined and stored."""
