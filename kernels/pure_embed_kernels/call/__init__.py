"""The description of a call, which operators take, and the protocols that a back end implements to run it."""
