"""All reading and writing of what is stored under a root: arm directories, and the code that they share."""
