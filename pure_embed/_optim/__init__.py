"""What an optimizer is made of, and the functions that make one."""
