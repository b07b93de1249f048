"""What runs any kernel: its ABI, the compiler and its disk cache, and the threads."""
