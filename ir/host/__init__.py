"""The process and its files: what eopt needs of the machine that it runs on."""
