"""How an upload gets from a caller to the disks of its edges."""
