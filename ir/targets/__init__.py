"""What a runtime does between the file and the run. `target.Target` is the interface, and `plain` too."""
