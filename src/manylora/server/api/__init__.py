"""The routes, with a module or a package for each dialect."""
