"""`make backends`: results in runtimes other than the one that eopt writes for."""
