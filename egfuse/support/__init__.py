"""What every package may use, and is no part of the compiler: errors, safe file writes, child processes."""
