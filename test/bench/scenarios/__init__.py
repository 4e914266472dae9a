"""One module for each scenario; the benchmark finds them by itself."""
